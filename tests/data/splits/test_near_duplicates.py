"""Near-duplicates are detected, and are assigned to one split."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from phantom_jax.data.images import keypoint_matching
from phantom_jax.data.splits.near_duplicates import make_duplicate_columns
from tests.data.helpers import load_dataset

TRANSFORMS = {
    "resized.png": lambda x: x.resize((120, 90)),
    "recompressed.jpg": lambda x: x,
    "gray.webp": lambda x: x.convert("L"),
    "mirrored.jpg": lambda x: ImageOps.mirror(x.crop((20, 10, 230, 170))),
    "rotated.jpg": lambda x: x.rotate(12, Image.Resampling.BILINEAR),
    "dark.jpg": lambda x: ImageEnhance.Brightness(x.rotate(90, expand=True)).enhance(0.7),
}


def draw_scene(seed):
    rng, image = np.random.default_rng(seed), Image.new("RGB", (240, 180), "gray")
    for vertices in rng.integers(0, 60, (60, 3, 2)) + rng.integers(-20, 200, (60, 1, 2)):
        ImageDraw.Draw(image).polygon(vertices.ravel().tolist(), tuple(rng.integers(20, 256, 3)))
    return image


def save_and_load_table(directory, images):
    for name, image in images.items():
        (directory / name).parent.mkdir(exist_ok=True)
        image.save(directory / name)
    return load_dataset(directory, image_size=(128, 128)).table


@pytest.mark.slow
def test_variants_share_their_originals_group_and_conflicts_are_listed_first(tmp_path, monkeypatch):
    monkeypatch.setattr(keypoint_matching, "_VIEW_BATCH_SIZE", 50)  # Forces several batches.
    images = {f"{'ab'[i % 2]}/{i}-original.png": draw_scene(i) for i in range(40)}
    for i in range(20):
        for name, transform in TRANSFORMS.items():
            images[f"{'ab'[i % 2]}/{i}-{name}"] = transform(draw_scene(i))
    table = save_and_load_table(tmp_path, images | {"a/39-mislabeled.jpg": draw_scene(39)})
    scene_ids = [path.rpartition("/")[2].partition("-")[0] for path in table.path]
    assert len(set(zip(scene_ids, table.split, strict=True))) == 40
    assert len(set(table.split)) == 3
    assert len(set(zip(scene_ids, table.duplicate_group, strict=True))) == 40
    assert len(set(table.duplicate_group)) == 22
    columns = make_duplicate_columns(table)
    assert list(columns["conflict"]) == [True] * 2 + [False] * 140
    assert "39-" in columns["path"][0]


def test_roboflow_exports_are_grouped_by_original_name(tmp_path):
    images = {f"{'ab'[i % 2]}/IMG_{i % 4}_jpg.rf.{i:032x}.jpg": draw_scene(i) for i in range(12)}
    table = save_and_load_table(tmp_path, images)
    assert np.unique(table.duplicate_group, return_counts=True)[1].tolist() == [3] * 4


@pytest.mark.slow
@pytest.mark.parametrize("background", [draw_scene(0), Image.new("RGB", (240, 180), "gray")])
def test_images_from_a_fixed_camera_are_not_near_duplicates(background, tmp_path):
    images = {f"{'ab'[i % 2]}/{i}.png": background.copy() for i in range(60)}
    for i, image in enumerate(images.values()):
        image.putpixel((50 + i, 90), (255, 0, 0))
    table = save_and_load_table(tmp_path, images)
    assert not any(table.duplicate_group)
    assert len(set(table.split)) == 3
