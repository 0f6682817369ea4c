"""Cached features of the frozen DINOv2-S encoder, without a run."""

from phantom_jax.encoders.pretrained import convert_from_timm, read_weights
from phantom_jax.encoders.spec import get_encoder_spec
from phantom_jax.features.extractor import FeatureExtractor
from phantom_jax.features.store import FeatureStore
from phantom_jax.ops.backend import get_backend_policy

NAME = "dinov2_small"
ENCODER = get_encoder_spec(NAME)


def make_feature_store(preprocessing, stripes=False):
    """Returns a store in the default precision, so that it shares a default run's cache."""
    weights = convert_from_timm(NAME, read_weights(ENCODER.repository))
    arguments = NAME, 2, stripes, weights, preprocessing, get_backend_policy().precision
    return FeatureStore(FeatureExtractor.from_backbone(*arguments))
