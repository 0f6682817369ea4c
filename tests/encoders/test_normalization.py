import flax.linen as nn

from phantom_jax.encoders.mode import Phase
from phantom_jax.encoders.normalization import BatchNorm
from tests.helpers import assert_close
from tests.ops.helpers import assert_same_value_and_gradients, sample_normal


def test_batch_norm_matches_flax_and_records_batch_statistics():
    x = 3 * sample_normal(0, 4, 3, 2, 5) + 1
    params = {"scale": sample_normal(1, 5), "bias": sample_normal(2, 5)}

    def make_function(layer):
        return lambda x, params: layer.apply({"params": params}, x, mutable="batch_stats")[0]

    layer, reference = BatchNorm(Phase(training=True)), nn.BatchNorm(use_running_average=False)
    assert_same_value_and_gradients(make_function(layer), make_function(reference), x, params)
    statistics = layer.apply({"params": params}, x, mutable="batch_stats")[1]["batch_stats"]
    assert_close(statistics["mean"], x.mean((0, 1, 2)))
    assert_close(statistics["variance"], x.var((0, 1, 2), ddof=1))
