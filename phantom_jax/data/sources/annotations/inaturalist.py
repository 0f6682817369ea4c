"""Reads iNaturalist's CSV export, for photos that were downloaded beside it."""

import collections
import os
import re
from pathlib import Path

from phantom_jax.data.images.image_files import has_image_suffix
from phantom_jax.data.sources.annotations.context import ReadContext, is_url
from phantom_jax.data.sources.annotations.records import AnnotatedImage, Annotations, Region
from phantom_jax.data.sources.annotations.rows import Row


def is_inaturalist(rows: list[Row]) -> bool:
    keys = rows[0].keys()
    return keys >= {"id", "scientific_name"} and not keys.isdisjoint(
        ("image_url", "quality_grade", "iconic_taxon_name", "observed_on")
    )


def read_inaturalist(rows: list[Row], path: Path, context: ReadContext) -> Annotations:
    """Labels photos by scientific name. The photos of one observation are a group.

    A photo is found by a column of file names, or else by the observation's ID or the photo's ID
    in the name of its file or directory.
    """
    field = context.columns.get("label") or "scientific_name"
    file_key = context.columns.get("path") or next(
        (key for row in rows for key, x in row.items() if has_image_suffix(x) and not is_url(x)),
        "",
    )
    files_by_id = {} if file_key else _index_files_by_number(context)
    images = []
    for row in rows:
        url = row.get("image_url", "")
        photo_id = match[1] if (match := re.search(r"/photos/(\d+)/", url)) else ""
        files = files_by_id.get(row["id"].removesuffix(".0")) or files_by_id.get(photo_id, [])
        if file_key and row[file_key]:
            files = [context.find_image(path, row[file_key])]
        metadata = context.select_metadata(row, group="id")
        regions = [Region(row[field], (), field)]
        images += [AnnotatedImage(file, regions, None, metadata) for file in files]
        if not files:
            missing = str(path.with_name(f"{row['id']}.jpg"))
            images.append(AnnotatedImage(missing, skip_reason="not downloaded"))
    return Annotations("iNaturalist", images, f"labels from {field}")


def _index_files_by_number(context: ReadContext) -> dict[str, list[str]]:
    """Indexes each image by the longest number in its name or its directory's name."""
    files = collections.defaultdict(list)
    for directory, paths in context.scan.images.items():
        for path in paths:
            stem = path.rpartition(os.sep)[2].rpartition(".")[0]
            numbers = re.findall(r"\d+", stem)
            if max(map(len, numbers), default=0) < 3:  # As in `123456/1.jpg`.
                numbers += [name for name in directory[-1:] if name.isdigit()]
            if numbers:
                files[max(numbers, key=len)].append(path)
    return files
