import json
import os
import pickle
import zipfile

import jax
import numpy as np
import pytest
import safetensors.flax
import safetensors.numpy

import phantom_jax
from phantom_jax.config import load_config
from phantom_jax.config.options import Options
from phantom_jax.core.errors import UserError
from phantom_jax.encoders.mode import Mode, PrecisionPolicy
from phantom_jax.encoders.pretrained import convert_from_timm, convert_to_timm, read_weights
from phantom_jax.encoders.spec import get_encoder_spec
from phantom_jax.models.network import merge_backbone_variables
from phantom_jax.training.initial_weights import load_initial_weights
from tests.helpers import FIXTURES, assert_close, make_tiny_run_arguments, run_cli
from tests.seeded_weights import make_seeded_images, make_seeded_tensor


def load_timm_reference(name):
    """Returns a seeded state dict, and the features that timm computes with it."""
    with np.load(FIXTURES / f"timm_{name}.npz") as file:
        shapes, features = json.loads(file["shapes"].item()), file["features"]
    return {key: make_seeded_tensor(key, shape) for key, shape in shapes.items()}, features


def load_weights(overrides):
    return load_initial_weights(Options.from_config(load_config("classify", overrides)).model)


@pytest.fixture(scope="module")
def resnet18_tensors():
    return load_timm_reference("resnet18")[0]


@pytest.mark.slow
@pytest.mark.unoptimized
@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("resnet18", "module."),
        ("resnet50", ""),
        ("hrnet_w32", ""),
        ("dinov2_small", ""),
        ("dinov2_base", ""),
    ],
)
def test_imported_features_match_timm(name, prefix, tmp_path):
    tensors, expected = load_timm_reference(name)
    path = tmp_path / "weights.safetensors"
    safetensors.numpy.save_file({prefix + key: value for key, value in tensors.items()}, path)
    assert load_weights({"model.pretrained": path}).backbone == name
    images = make_seeded_images(*((70, 42) if name.startswith("dinov2") else (64, 32)))
    variables = convert_from_timm(name, read_weights(str(path)))
    # The ResNets cover the CPU's convolution kernels, which take minutes to compile for HRNet.
    mode = Mode(precision_policy=PrecisionPolicy(portable=name == "hrnet_w32"))
    backbone = get_encoder_spec(name).build(mode, 2)
    assert_close(jax.jit(backbone.apply)(variables, images).output, expected)
    for key, tensor in convert_to_timm(merge_backbone_variables({}, variables)).items():
        assert np.array_equal(tensor, tensors[key]), key


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer3.1.bn2.running_var": None}, "missing: layer3.1.bn2.running_var"),
        ({"layer1.2.conv1.weight": np.zeros((64, 64, 3, 3))}, "unexpected: layer1.2.conv1.weight"),
        ({"conv1.weight": np.zeros((64, 1, 7, 7))}, "wrong shape: conv1.weight"),
        ({"bn1.bias": np.full(64, np.nan)}, "not finite: bn1.bias"),
    ],
)
def test_mismatched_weights_are_rejected(change, message, resnet18_tensors):
    tensors = {k: v for k, v in (resnet18_tensors | change).items() if v is not None}
    with pytest.raises(UserError, match=message):
        convert_from_timm("resnet18", tensors)


@pytest.mark.parametrize("name", ["zipped.pth", "unzipped.pth"])
def test_reads_zip_and_legacy_torch_formats(name):
    tensors = read_weights(str(FIXTURES / name))
    grid = np.arange(24.0).reshape(2, 3, 4)
    expected = {"plain": grid, "view": grid[1].T, "half": grid, "bfloat": grid}
    expected |= {"parameter": grid + 1, "count": 7}
    assert tensors.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_array_equal(tensors[key].astype(float), value)


def test_reads_the_tar_format_of_torchvisions_oldest_weights():
    """PyTorch's own loader reads this file as the same tensors."""
    tensors = read_weights(str(FIXTURES / "tarred.pth"))
    np.testing.assert_array_equal(tensors["conv.weight"], np.arange(6).reshape(3, 2).T)
    np.testing.assert_array_equal(tensors["bn.running_mean"], [4, 5])


def test_reading_torch_file_executes_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with zipfile.ZipFile(tmp_path / "payload.pth", "w") as archive:
        archive.writestr("payload/data.pkl", pickle.dumps({"conv1.weight": Payload()}, protocol=2))
    assert read_weights(str(tmp_path / "payload.pth")) == {}
    assert not (tmp_path / "ran").exists()


def test_invalid_pretrained_sources_raise_user_error(tmp_path):
    truncated = tmp_path / "truncated.pth"
    truncated.write_bytes((FIXTURES / "unzipped.pth").read_bytes()[:-9])
    for source, backbone, message in [
        (str(truncated), "resnet18", "not a readable"),
        ("weights/missing.pth", "resnet18", "is not a file"),
        ("imagenet", "convnet", "no ImageNet weights"),
    ]:
        with pytest.raises(UserError, match=message):
            load_weights({"model.pretrained": source, "model.backbone": backbone})


def test_backbone_and_pretrained_select_the_hub_repository(monkeypatch, tmp_path):
    def download_file(repository, name, revision):
        if repository != "some/model":
            raise ConnectionError
        safetensors.flax.save_file({"bn1.bias": jax.numpy.ones(2, "bfloat16")}, tmp_path / name)
        return str(tmp_path / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    assert read_weights("some/model")["bn1.bias"].tolist() == [1, 1]
    for overrides, name in [
        ({}, "vit_small_patch14_dinov2.lvd142m"),
        ({"model.backbone": "resnet50"}, "resnet50.tv_in1k"),
        ({"model.pretrained": "imagenet"}, "resnet18.tv_in1k"),
    ]:
        with pytest.raises(UserError, match=f"Could not get .* of timm/{name}"):
            load_weights(overrides)


@pytest.mark.slow
@pytest.mark.unoptimized
def test_training_starts_from_pretrained_weights(image_directory, resnet18_tensors, tmp_path):
    safetensors.numpy.save_file(resnet18_tensors, tmp_path / "weights.safetensors")
    settings = {"model.backbone": "resnet18", "model.pretrained": tmp_path / "weights.safetensors"}
    settings |= {"model.tuning": "full", "train.learning_rate": 0, "train.epochs": 1}
    run_cli(*make_tiny_run_arguments(image_directory, tmp_path / "run", settings))
    trained = phantom_jax.load(tmp_path / "run").variables["params"]["backbone"]
    kernel = trained["layer4.1"]["conv2"]["kernel"].transpose(3, 2, 0, 1)
    np.testing.assert_array_equal(kernel, resnet18_tensors["layer4.1.conv2.weight"])
