from pathlib import Path

from tests.data.helpers import load_dataset
from tests.helpers import write_class_directories, write_image


def test_auto_image_size_follows_the_images_aspect_ratio(tmp_path):
    for index in range(12):
        write_image(tmp_path / str(index % 4) / f"{index}.png", index, size=(64, 128))
    dataset = load_dataset(tmp_path, task="reid", image_size="auto")
    assert dataset.images.preprocessing.image_size == (64, 128)


def test_trusted_images_are_excluded_from_training(tmp_path):
    trusted = write_class_directories(tmp_path / "trusted", count=4)
    data = write_class_directories(tmp_path / "data", count=10)
    table = load_dataset(data, trusted_path=trusted).table
    assert min(int(Path(path).stem) for path in table.path[table.split == "train"]) == 4


def test_resumed_run_keeps_its_splits_when_trusted_path_changes(tmp_path):
    trusted = write_class_directories(tmp_path / "trusted", count=4)
    data = write_class_directories(tmp_path / "data", count=10)
    for old_path, new_path in (("", trusted), (trusted, "")):
        previous = load_dataset(data, trusted_path=old_path).table
        resumed = load_dataset(data, previous_table=previous, trusted_path=new_path).table
        assert list(resumed.split) == list(previous.split)
