import numpy as np
import optax
import pytest

from phantom_jax.config.options import TrainOptions
from phantom_jax.training.optimizer import make_optimizer, make_schedule


def test_each_parameter_group_has_its_learning_rate_and_weight_decay_is_l2():
    options = TrainOptions(
        optimizer="sgd",
        learning_rate=0.1,
        head_learning_rate=0.2,
        classifier_learning_rate=0.4,
        weight_decay=0.5,
        schedule="exponential",
    )
    optimizer = make_optimizer(options, make_schedule(options, num_steps=10, steps_per_epoch=1))
    params = dict.fromkeys(["backbone", "mean", "classifiers"], np.float32(2))
    gradients, state = optax.tree.ones_like(params), optimizer.init(params)
    # The gradient with its L2 term is 2. The momentum and the decay per epoch are both 0.9.
    for factor in (2, 0.9 * (2 + 0.9 * 2)):
        updates, state = optimizer.update(gradients, state, params)
        assert [-updates[name] / factor for name in params] == pytest.approx([0.1, 0.2, 0.4])


def test_warmup_is_linear_from_warmup_from_over_warmup_steps():
    options = TrainOptions(warmup_steps=99, warmup_from=0.1)
    schedule = make_schedule(options, num_steps=1000, steps_per_epoch=10)
    assert [schedule(step) for step in (0, 49, 99)] == pytest.approx([0.109, 0.55, 1])
