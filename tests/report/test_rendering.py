import collections

import jinja2
import numpy as np
import pytest

from phantom_jax.config.options import Options
from phantom_jax.data.images.preprocessing import Preprocessing
from phantom_jax.report.contact_sheet import write_contact_sheet
from phantom_jax.report.rendering import write_page
from phantom_jax.tasks.base import NextStep
from tests.helpers import write_image


@pytest.mark.parametrize("missing", ["name", "sections", "omitted_count"])
def test_undefined_variable_raises_and_writes_no_file(missing, tmp_path):
    values = {"name": "sheet", "sections": [], "omitted_count": 0}
    del values[missing]
    with pytest.raises(jinja2.UndefinedError, match=missing):
        write_page("contact_sheet.html", values, tmp_path / "sheet.html")
    assert not list(tmp_path.iterdir())


def test_contact_sheet_truncates_large_clusters_and_lists_singletons_last(tmp_path):
    paths = np.array([str(write_image(tmp_path / f"{i}.png", i)) for i in range(25)])
    cluster_ids = np.repeat([0, 1, 2], [2, 21, 2])
    confidence = np.array([np.nan, 0.99, 0.1])[cluster_ids]
    sheet = tmp_path / "sheet.html"
    write_contact_sheet(paths, cluster_ids, confidence, Preprocessing((8, 8), "stretch"), sheet)
    html = sheet.read_text()
    assert [text.partition("</h3>")[0] for text in html.split("<h3>")[1:]] == [
        "Cluster 1: 21 images, of which these are the first. Confidence 0.99",
        "Cluster 2: 2 images. Confidence 0.10. Caution: it may mix individuals",
        "Singletons: 2 images",
    ]
    assert html.count("<img") == 24


@pytest.mark.parametrize(
    ("template", "results"),
    [("classification.html", {"images": 0}), ("reid.html", {"queries": 0})],
)
def test_report_renders_without_scores_or_optional_results(template, results, tmp_path):
    values = {
        "name": "run",
        "results": results,
        "settings": Options().to_flat_dict() | {"method": "ce"},
        "summary": collections.defaultdict(str, test="no test images"),
        "next_step": NextStep("add images"),
        "data_summary": "",
        "image_summary": "",
        "training_charts": {},
        "suspects": [],
    }
    write_page(template, values, tmp_path / "report.html")
    assert "No test images." in (tmp_path / "report.html").read_text()
