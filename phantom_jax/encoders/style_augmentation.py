"""Style augmentation: perturbs the per-channel statistics of feature maps in training.

Partners and statistics come from the global batch, so results do not depend on the device count.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from phantom_jax.encoders.mode import Mode

APPLY_PROBABILITIES = {"mixstyle": 0.5, "efdmix": 0.5, "dsu": 0.5, "padain": 0.01}
_CONCENTRATION = 0.1  # Of the Beta distribution of the mixing weight.
_EPSILON = 1e-6


def augment_style(x: Array, mode: Mode, stage: int, stream: int) -> Array:
    """Randomly applies `mode.style` inside a backbone's `__call__`.

    Args:
        x: Feature maps, shape `[batch, height, width, channels]`.
        mode: The settings of the forward pass.
        stage: The backbone stage that produced `x`; the stem is stage 0.
        stream: Selects the random stream. It must be unique within the calling module.

    Returns:
        Feature maps of the same shape and dtype.
    """
    kind, last_stage = mode.style
    if kind == "none" or (kind in ("mixstyle", "efdmix") and not 1 <= stage <= last_stage):
        return x
    # Flax derives the key from the module's name, so renaming it would change seeded results.
    apply_key, key = jax.random.split(_StyleKey(name=f"Restyle_{stream}")())
    perturbed = perturb_style(x.astype(jnp.float32), kind, key, mode.phase.axis_name)
    is_applied = jax.random.bernoulli(apply_key, APPLY_PROBABILITIES[kind])
    return jnp.where(is_applied, perturbed.astype(x.dtype), x)


class _StyleKey(nn.Module):
    def __call__(self) -> Array:
        return self.make_rng("style")


def perturb_style(x: Array, kind: str, key: Array, axis_name: str | None = None) -> Array:
    """Applies MixStyle, EFDMix, DSU or pAdaIN unconditionally.

    Args:
        x: This device's feature maps, shape `[batch, height, width, channels]`.
        kind: `mixstyle`, `efdmix`, `dsu` or `padain`.
        key: PRNG key, equal on all devices.
        axis_name: The mapped axis that the global batch is sharded over, if any.

    Returns:
        Feature maps of the same shape.
    """

    def all_gather(values: Array) -> Array:
        return lax.all_gather(values, axis_name, tiled=True) if axis_name else values

    flat = x.reshape(len(x), -1, x.shape[-1])
    global_size = len(x) * (lax.axis_size(axis_name) if axis_name else 1)
    indices = jnp.arange(len(x)) + (lax.axis_index(axis_name) * len(x) if axis_name else 0)
    partner_key, sample_key = jax.random.split(key)
    partners = jax.random.permutation(partner_key, global_size)[indices]
    weight = jax.random.beta(sample_key, _CONCENTRATION, _CONCENTRATION, (global_size, 1, 1))
    weight = weight[indices]
    if kind == "efdmix":
        ranks = flat.argsort(1).argsort(1)
        matched = jnp.take_along_axis(all_gather(jnp.sort(flat, 1))[partners], ranks, 1)
        return (flat + (1 - weight) * (matched - lax.stop_gradient(flat))).reshape(x.shape)

    style = jnp.stack([flat.mean(1), _compute_std(flat, 1)], 1)
    if kind == "dsu":
        noise = jax.random.normal(sample_key, (global_size, *style.shape[1:]))[indices]
        target = style + noise * _compute_std(all_gather(style), 0)
    elif kind == "padain":
        target = lax.stop_gradient(all_gather(style)[partners])
    else:
        style = lax.stop_gradient(style)
        target = weight * style + (1 - weight) * all_gather(style)[partners]
    return ((flat - style[:, :1]) / style[:, 1:] * target[:, 1:] + target[:, :1]).reshape(x.shape)


def _compute_std(x: Float[Array, "..."], axis: int) -> Array:
    return jnp.sqrt(x.var(axis, ddof=min(1, x.shape[axis] - 1)) + _EPSILON)
