"""Reconciles the inputs of a labeling session with the journal of the earlier ones."""

import numpy as np

from phantom_jax.data.images.digests import compute_digests
from phantom_jax.data.table import Table
from phantom_jax.pipeline.labeling.inputs import LabelingInputs
from phantom_jax.pipeline.labeling.journal import Journal


def import_labels(journal: Journal, inputs: LabelingInputs, names: list[str]) -> None:
    """Stores the class `names` and the labels of `inputs` that no earlier session imported."""
    state, table = journal.read_state(), inputs.table
    table = table[(table.label != "") & (table.digest != "")]
    images = [
        (digest, path, name)
        for digest, path, name in zip(table.digest, table.path, table.label, strict=True)
        if (digest, name) not in state.imported_labels
        and not (digest in state.labels and path in inputs.parent_paths)
    ]
    names = names + sorted(set(inputs.predictions.values()))
    names = [name for name in names if name not in state.imported_classes]
    if images or names:
        journal.append("import", images=images, classes=names)


def find_unlisted_images(journal: Journal, inputs: LabelingInputs) -> Table:
    """Returns the images that earlier sessions labeled, if they are not among `inputs`."""
    state = journal.read_state()
    digests = sorted(state.labels.keys() - set(inputs.table.digest))
    paths = [state.paths[digest] for digest in digests]
    table = Table.from_paths(paths, digest=digests)
    return table[table.digest == np.array(compute_digests(paths), object)]
