"""The optimizer and its schedule, with separate rates for backbone, heads and classifiers."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from phantom_jax.config.options import TrainOptions

_MOMENTUM = 0.9
_DECAY_PER_EPOCH = 0.9


def make_schedule(options: TrainOptions, num_steps: int, steps_per_epoch: int) -> optax.Schedule:
    """Returns a function from step to learning rate multiplier: linear warmup, then decay."""
    warmup_steps = min(options.warmup_steps, num_steps - 1) or int(options.warmup * num_steps)
    if options.schedule == "cosine":
        decay = optax.cosine_decay_schedule(1.0, num_steps - warmup_steps)
    elif options.schedule == "drops":
        drops = {num_steps // 3: 0.1, 3 * num_steps // 4: 0.1}  # Epochs 40 and 90 of 120.
        decay = optax.piecewise_constant_schedule(1.0, drops)
    else:
        decay = optax.exponential_decay(1.0, steps_per_epoch, _DECAY_PER_EPOCH, staircase=True)

    def compute_multiplier(step: Any) -> Any:
        warmup = options.warmup_from + (1 - options.warmup_from) * (step + 1) / (warmup_steps + 1)
        return jnp.where(step < warmup_steps, warmup, decay(step - warmup_steps))

    return compute_multiplier


def make_optimizer(
    options: TrainOptions, schedule: optax.Schedule, trainable_mask: Any = None
) -> optax.GradientTransformation:
    """Builds Adam, AdamW or SGD with momentum.

    As in PyTorch, weight decay is an L2 term in the gradient for Adam and SGD. AdamW decays the
    kernels directly, and does not decay biases, normalization scales or embeddings.

    Args:
        options: Optimizer name, learning rates, weight decay and gradient clipping.
        schedule: Multiplier of all learning rates, from `make_schedule`.
        trainable_mask: Tree of booleans that selects the parameters to train, or None for all.

    Returns:
        A transformation of parameter trees whose top-level keys name the parameter groups.
    """
    rates = {"backbone": options.learning_rate, "classifiers": options.classifier_learning_rate}

    def scale_by_group(updates: Any, _: Any) -> Any:
        return {
            group: optax.tree.scale(rates.get(group, options.head_learning_rate), update)
            for group, update in updates.items()
        }

    transforms = [optax.clip_by_global_norm(options.clip_norm)] if options.clip_norm else []
    if options.optimizer == "adamw":
        weight_decay = optax.add_decayed_weights(options.weight_decay, _make_kernel_mask)
        transforms += [optax.scale_by_adam(), weight_decay]
    else:
        momentum = optax.scale_by_adam() if options.optimizer == "adam" else optax.trace(_MOMENTUM)
        transforms += [optax.add_decayed_weights(options.weight_decay), momentum]
    transforms += [optax.scale_by_learning_rate(schedule), optax.stateless(scale_by_group)]
    optimizer = optax.chain(*transforms)
    # `optax.masked` passes the other gradients through as updates; `TrainStep` makes them zero.
    return optimizer if trainable_mask is None else optax.masked(optimizer, trainable_mask)


def _make_kernel_mask(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: path[-1].key.startswith("kernel"), params)
