"""Reading the layouts of re-identification data sets."""

import pytest

from phantom_jax.core.errors import UserError
from phantom_jax.data.sources.readers import read_labeled_images
from phantom_jax.data.table import ReadOptions
from tests.helpers import write_files, write_image


def read_rows(root):
    table = read_labeled_images(root, ReadOptions(is_reid=True)).table
    table = table[table.label != ""]
    return sorted(zip(table.split, table.label, table.camera, strict=True))


def test_market_is_found_below_the_source_and_junk_is_dropped(tmp_path):
    write_files(
        tmp_path / "0009_c9" / "Market",
        "bounding_box_train/0002_c1s1_000451_03.jpg",
        "query/0001_c12s1_001051_00.jpg.jpg",
        "bounding_box_test/0001_c2s1_000301_00.jpg",
        "bounding_box_test/0000_c3s1_000001_01.jpg",
        "bounding_box_test/-1_c3s1_000001_02.jpg",
        "gt_bbox/0001_c1s1_001051_00.jpg",
        "images/-1_c4s1_000001_01.jpg",
    )
    assert read_rows(tmp_path) == [
        ("gallery", "0000", "3"),
        ("gallery", "0000", "4"),
        ("gallery", "0001", "2"),
        ("query", "0001", "12"),
        ("train", "0002", "1"),
    ]


def test_veri_reads_three_digit_cameras(tmp_path):
    write_files(
        tmp_path,
        "image_train/0001_c001_1.jpg",
        "image_query/0002_c002_1.jpg",
        "image_test/0002_c020_1.jpg",
    )
    assert read_rows(tmp_path) == [
        ("gallery", "0002", "20"),
        ("query", "0002", "2"),
        ("train", "0001", "1"),
    ]


def test_cuhk03_root_with_both_variants_raises(tmp_path):
    for variant in ("detected", "labeled"):
        write_files(
            tmp_path / variant,
            *(f"{f}/0001_c1_1.png" for f in ("bounding_box_train", "query", "bounding_box_test")),
        )
    assert len(read_rows(tmp_path / "labeled")) == 3
    with pytest.raises(UserError, match=r"several data sets \(detected, labeled\)"):
        read_rows(tmp_path)


@pytest.mark.parametrize("pattern", ["{}", "mask_{}_v2"])
def test_msmt17_keeps_train_and_test_identities_distinct(pattern, tmp_path):
    for camera, name in enumerate(["train", "val", "query", "gallery"], 9):
        file = f"0000/0000_000_{camera:02}_0303morning_0015_0.jpg"
        write_image(tmp_path / pattern.format("train" if camera < 11 else "test") / file, camera)
        (tmp_path / f"list_{name}.txt").write_bytes(f"{file} 0\r\n\r\n".encode())
    assert read_rows(tmp_path) == [
        ("gallery", "test_0", "12"),
        ("query", "test_0", "11"),
        ("train", "train_0", "9"),
        ("validation", "train_0", "10"),
    ]
    assert set(read_labeled_images(tmp_path, ReadOptions(is_reid=True)).table.path) == set(
        map(str, tmp_path.rglob("*.jpg"))
    )


def test_split_and_identity_directories_are_read(tmp_path):
    write_files(tmp_path / "split", "Train/a/1.png", "query/b/2.png", "gallery/b/3.png")
    assert read_rows(tmp_path / "split") == [
        ("gallery", "b", ""),
        ("query", "b", ""),
        ("train", "a", ""),
    ]


def test_market_file_names_give_cameras_in_any_layout(tmp_path):
    write_files(tmp_path, "train/07/07_c1_a.png", "query/08_c2_a.png", "gallery/-1_c1_a.png")
    assert read_rows(tmp_path) == [("query", "08", "2"), ("train", "07", "1")]
