"""The CSV encoding of prediction sets."""

import csv

import numpy as np

from phantom_jax.inference.prediction_columns import _format_prediction_set


def test_prediction_set_parses_as_pipe_delimited_csv():
    def format_set(labels):
        count = len(labels)
        return _format_prediction_set(
            np.array(labels, object), -np.arange(float(count)), np.ones(count, bool)
        )

    ordinary = ["cat", "sea bird", '12" pipe', "a\\b", "a,b"]
    assert format_set(ordinary) == "|".join(ordinary)
    labels = ["cat|dog", "|", '"quoted"', 'a"|"b', "two\nlines", *ordinary]
    assert next(csv.reader([format_set(labels)], delimiter="|")) == labels
