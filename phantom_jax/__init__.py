"""Image models that train on messy data and say when not to trust a prediction.

Names are imported lazily, so that the command line starts quickly.
"""

# ruff: noqa: F401
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from phantom_jax import corruptions
    from phantom_jax.api import train
    from phantom_jax.estimators.label_issues import find_label_issues
    from phantom_jax.estimators.probability_calibration import calibrate
    from phantom_jax.estimators.probe_classifier import ProbeClassifier
    from phantom_jax.features.encoder import load_encoder
    from phantom_jax.inference.model import load
    from phantom_jax.methods import Method, register_method
    from phantom_jax.methods.gaussians import fuse
    from phantom_jax.methods.mining import mine_contexts
    from phantom_jax.methods.phantom import phantom_loss
    from phantom_jax.metrics.neighbors import nearest
    from phantom_jax.metrics.retrieval import evaluate_retrieval
    from phantom_jax.models.gaussian_head import GaussianHead
    from phantom_jax.pipeline.labeling.learner import ActiveLearner
    from phantom_jax.tasks.reid.gallery import Gallery
    from phantom_jax.tasks.reid.identity_clusters import cluster

_MODULE_BY_NAME = {
    "ActiveLearner": "pipeline.labeling.learner",
    "Gallery": "tasks.reid.gallery",
    "GaussianHead": "models.gaussian_head",
    "Method": "methods",
    "ProbeClassifier": "estimators.probe_classifier",
    "calibrate": "estimators.probability_calibration",
    "cluster": "tasks.reid.identity_clusters",
    "evaluate_retrieval": "metrics.retrieval",
    "find_label_issues": "estimators.label_issues",
    "fuse": "methods.gaussians",
    "load": "inference.model",
    "load_encoder": "features.encoder",
    "mine_contexts": "methods.mining",
    "nearest": "metrics.neighbors",
    "phantom_loss": "methods.phantom",
    "register_method": "methods",
    "train": "api",
}
__all__ = sorted([*_MODULE_BY_NAME, "corruptions"])


def __getattr__(name: str) -> Any:
    if name == "corruptions":
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
