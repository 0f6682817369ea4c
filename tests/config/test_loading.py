"""Loading config files, and the explicit keys of a request."""

import shutil

import pytest

from phantom_jax.config import load_config
from phantom_jax.config.loading import ConfigFile, list_builtin_configs
from phantom_jax.config.request import make_request
from phantom_jax.core.errors import RunMismatchError, UserError
from phantom_jax.pipeline.resumption import load_resumable_record
from phantom_jax.storage.run_directory import RunDirectory
from phantom_jax.storage.run_record import RunRecord, write_record


def write_config_file(directory, expression, *statements):
    lines = [f"config = {expression}", *statements, "return config"]
    header = "from phantom_jax.config import base_config, load_config\ndef get_config():\n"
    path = directory / "custom.py"
    path.write_text(header + "".join(f"    {line}\n" for line in lines))
    return str(path)


@pytest.mark.parametrize("name", list_builtin_configs())
def test_builtin_config_gives_same_request_by_name_and_by_path(name):
    request = make_request(name)
    assert request == make_request(str(list_builtin_configs()[name]))
    assert (request.base, request.explicit_keys) == (name, set())


def test_overrides_are_converted_to_the_type_of_their_key():
    texts = {"data.image_size": "(32, 16)", "augment.mirror": "false", "data.path": "007"}
    config = load_config("quickstart", texts | {"data.label_noise": "0", "train.epochs": "1e2"})
    assert (config.data.image_size, config.augment.mirror) == ((32, 16), False)
    assert (config.data.path, config.data.label_noise, config.train.epochs) == ("007", 0.0, 100)


def test_overriding_epochs_clears_steps():
    assert load_config("market_small").train.steps == 2000
    assert load_config("market_small", {"train.epochs": "1"}).train.steps == 0


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("classify", {"model.head": "probe"}, "model.head=probe needs task=classification"),
        ("classify", {"model.head": "whitened", "model.tuning": "frozen"}, "needs task=reid"),
        ("reid", {"train.batch_size": 4}, "nearest valid value is 8"),
        ("reid", {"train.batch_size": 31}, "nearest valid value is 32"),
        ("classify", {"data.value_range": "9,1"}, "must be auto, none or a pair"),
    ],
)
def test_conflicting_settings_are_rejected(name, overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(name, overrides)


def test_mistyped_key_in_config_file_suggests_closest_key(tmp_path):
    with pytest.raises(UserError, match='Did you mean "epochs"'):
        load_config(write_config_file(tmp_path, "base_config()", "config.train.epocs = 3"))


def test_config_file_is_executed_once_for_all_requests(tmp_path, capsys):
    path = write_config_file(tmp_path, "load_config('classify')", "print('called')")
    make_request(path)
    assert capsys.readouterr().out == "called\n"
    config_file = ConfigFile(path)
    assert make_request(config_file, {"seed": 1}).config.seed == 1
    assert make_request(config_file).config.seed == 0
    assert capsys.readouterr().out == "called\n"


@pytest.mark.parametrize(
    ("expression", "expected_base", "expected_keys"),
    [
        ("base_config()", "", set()),
        ("load_config('quickstart')", "quickstart", set()),
        ("load_config('reid', {'ual.masks': 3})", "reid", {"ual.masks"}),
        # This has the values of `quickstart`, but was not loaded from it.
        ("load_config('fashion', {'data.label_noise': 0.3})", "fashion", {"data.label_noise"}),
    ],
)
def test_keys_set_by_config_file_are_explicit(expression, expected_base, expected_keys, tmp_path):
    path = write_config_file(tmp_path, expression, "config.train.epochs = 7")
    request = make_request(path, {"seed": 0})
    assert request.base == expected_base
    assert request.explicit_keys == expected_keys | {"train.epochs", "seed"}


def test_run_stored_with_another_base_resumes_from_the_same_config_file(tmp_path):
    """Format 2 runs may record the built-in config whose values were closest to the file's."""
    path = str(shutil.copy(list_builtin_configs()["fashion"], tmp_path / "custom.py"))
    request = make_request(path)
    stored = request._replace(base="fashion", explicit_keys=frozenset())
    run_directory = RunDirectory(tmp_path / "run")
    write_record(RunRecord(stored, stored.config), run_directory.config)
    assert load_resumable_record(run_directory, request).settings == request.config
    with pytest.raises(RunMismatchError, match="seed was 0 and is now 1"):
        load_resumable_record(run_directory, make_request(path, {"seed": 1}))
