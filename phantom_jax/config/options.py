"""Typed options: every config key with its type, default and valid range.

docs/configuration.md explains each key. If the default of a new key changes what a run does,
`storage/migrations.py` must give stored runs the value that they were trained with.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from phantom_jax.config.settings import Setting, flatten_config
from phantom_jax.core.errors import make_unknown_name_error


def _field(default: Any, **constraints: Any) -> Any:
    return dataclasses.field(default=default, metadata={"setting": Setting(default, **constraints)})


def _choice(*choices: str) -> Any:
    return _field(choices[0], choices=choices)


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """The data source, its preprocessing and its splits."""

    path: str | tuple[str, ...] = _field("", allow_list=True)
    layout: str = _field("")
    columns: str = _field("")
    image_size: tuple[int, int] = _field((224, 224), low=8, high=2048, allow_auto=True)
    resize: str = _choice("stretch", "pad", "crop")
    interpolation: str = _choice("auto", "bilinear", "bicubic")
    value_range: str = _field("auto")
    pages: str = _field("")
    bands: str = _field("")
    near_copies: bool = _field(True)
    holdout_domain: str = _field("")
    validation_fraction: float = _field(0.1, high=0.45, allow_auto=True)
    test_fraction: float = _field(0.1, high=0.45, allow_auto=True)
    label_noise: float = _field(0.0, high=1)
    trusted_path: str = _field("")
    corrections: str = _field("")
    parent_run: str = _field("")
    random_sample: str = _field("")


@dataclasses.dataclass(frozen=True)
class AugmentOptions:
    """Image augmentation during training."""

    mirror: bool = _field(False, allow_auto=True)
    translate: float = _field(0.0, high=0.5)
    padding: str = _choice("edge", "black")
    enlarge: float = _field(0.0, high=1)
    zoom: float = _field(0.0, high=0.5, allow_auto=True)
    color_jitter: float = _field(0.0, high=0.5)
    grayscale: float = _field(0.0, high=1)
    repaint: float = _field(0.0, high=1, allow_auto=True)
    erase: float = _field(0.0, high=1)
    erase_area: float = _field(0.25, low=0.02, high=1)
    degrade: float = _field(0.0, high=1)


@dataclasses.dataclass(frozen=True)
class MixOptions:
    """Mixup and feature-style mixing."""

    mixup: bool = _field(False)
    style: str = _choice("none", "mixstyle", "efdmix", "dsu", "padain", "auto")
    last_stage: int = _field(3, low=1, high=3)


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """The backbone, its initial weights and the head."""

    backbone: str = _field("resnet18")
    pretrained: str = _field("imagenet")
    tuning: str = _choice("full", "frozen", "auto")
    tuned_blocks: int = _field(0, allow_auto=True)
    last_stride: int = _field(2, low=1, high=2)
    masked: bool = _field(False)
    head: str = _choice("flatten", "pool", "neck", "linear", "probe", "whitened", "auto")
    embedding_size: int = _field(64, low=1)
    dropout: float = _field(0.4, high=0.95)


@dataclasses.dataclass(frozen=True)
class PhantomOptions:
    """Hyperparameters of `method=phantom`."""

    classifiers: str = _choice("separate", "shared")
    mining: str = _choice("schedule", "always", "never")
    own_weight: float = _field(0.0)
    margin: float = _field(1.0)
    normalize_triplet: bool = _field(False)
    triplet_weight: float = _field(3e-3)
    kl_weight: float = _field(1e-4)


@dataclasses.dataclass(frozen=True)
class DulOptions:
    """Hyperparameters of `method=dul`."""

    kl_weight: float = _field(1e-2)


@dataclasses.dataclass(frozen=True)
class EacOptions:
    """Hyperparameters of `method=eac`."""

    weight: float = _field(5.0)


@dataclasses.dataclass(frozen=True)
class UalOptions:
    """Hyperparameters of `method=ual`."""

    keep: float = _field(0.7, low=0.05, high=1)
    masks: int = _field(10, low=2, high=100)
    label_smoothing: float = _field(0.1, low=0.01, high=0.9)


@dataclasses.dataclass(frozen=True)
class ReidOptions:
    """Batch composition and losses for re-identification."""

    images_per_identity: int = _field(4, low=2)
    label_smoothing: float = _field(0.1, high=0.9)
    triplet: str = _choice("cosine", "euclidean")
    margin: float = _field(0.3, high=4)


@dataclasses.dataclass(frozen=True)
class TrainOptions:
    """The optimizer, its schedule and checkpointing."""

    epochs: int = _field(20, low=1)
    steps: int = _field(0)
    batch_size: int = _field(64, low=2, high=2**16)
    optimizer: str = _choice("adam", "adamw", "sgd", "auto")
    learning_rate: float = _field(4e-4, allow_auto=True)
    head_learning_rate: float = _field(4e-4)
    classifier_learning_rate: float = _field(4e-3, allow_auto=True)
    weight_decay: float = _field(1e-4, allow_auto=True)
    clip_norm: float = _field(0.0, allow_auto=True)
    schedule: str = _choice("cosine", "exponential", "drops")
    warmup: float = _field(0.0, high=0.9)
    warmup_steps: int = _field(0)
    warmup_from: float = _field(0.0, high=1)
    correct_labels: bool = _field(False)
    weights: str = _choice("last", "average", "best")
    precision: str = _choice("auto", "float32", "bfloat16", "int8")
    checkpoint_every_steps: int = _field(500, low=1)


@dataclasses.dataclass(frozen=True)
class AbstainOptions:
    """Targets for abstention and prediction sets."""

    target_error: float = _field(0.05, low=1e-4, high=0.9)
    budget: float = _field(0.0, high=0.95)
    confidence: float = _field(0.9, low=0.5, high=0.9999)
    set_coverage: float = _field(0.9, low=0.5, high=0.9999)


@dataclasses.dataclass(frozen=True)
class Options:
    """Immutable, hashable settings of a run. Attribute paths equal the dotted config keys.

    A field declared with `allow_auto` holds the string "auto" until the pipeline resolves it. Its
    annotation is the resolved type.
    """

    seed: int = _field(0, high=2**31 - 1)
    task: str = _choice("classification", "reid")
    method: str = _choice("phantom", "ce", "ual", "dul", "rul", "eac", "scn")
    data: DataOptions = DataOptions()
    augment: AugmentOptions = AugmentOptions()
    mix: MixOptions = MixOptions()
    model: ModelOptions = ModelOptions()
    phantom: PhantomOptions = PhantomOptions()
    dul: DulOptions = DulOptions()
    eac: EacOptions = EacOptions()
    ual: UalOptions = UalOptions()
    reid: ReidOptions = ReidOptions()
    train: TrainOptions = TrainOptions()
    abstain: AbstainOptions = AbstainOptions()

    @classmethod
    def from_config(cls, config: ConfigDict) -> "Options":
        """Converts a `ConfigDict`, validating it as `from_flat_dict` does."""
        return cls.from_flat_dict(flatten_config(config))

    @classmethod
    def from_flat_dict(cls, values: Mapping[str, Any]) -> "Options":
        """Builds options from the defaults and validated `values`.

        Args:
            values: Values by dotted key, typed or as command-line text. `method` need not be
                registered, since a stored run may have been trained with a user's own method.

        Raises:
            UserError: A key is unknown or a value is invalid.
        """
        return cls().override(
            {
                key: value if key == "method" else parse_setting(key, value)
                for key, value in values.items()
            }
        )

    def to_flat_dict(self) -> dict[str, Any]:
        """Returns the values by dotted key, sorted by key."""
        return dict(sorted(flatten_config(dataclasses.asdict(self)).items()))

    def override(self, values: Mapping[str, Any]) -> "Options":
        """Returns a copy with `values`, given by dotted key, applied without validation."""
        changes: dict[str, Any] = {}
        for key, value in values.items():
            value = tuple(value) if isinstance(value, list) else value  # JSON has no tuples.
            name, _, field_name = key.partition(".")
            if field_name:
                section = changes.get(name, getattr(self, name))
                value = dataclasses.replace(section, **{field_name: value})
            changes[name] = value
        return dataclasses.replace(self, **changes)


def _collect_settings(options_class: Any) -> dict[str, Any]:
    return {
        field.name: field.metadata.get("setting") or _collect_settings(field.type)
        for field in dataclasses.fields(options_class)
    }


SETTINGS: dict[str, Setting] = flatten_config(_collect_settings(Options))


def parse_setting(key: str, value: Any) -> Any:
    """Validates `value`, which may be command-line text, and converts it to the type of `key`."""
    if key not in SETTINGS:
        raise make_unknown_name_error("config key", key, SETTINGS)
    return SETTINGS[key].parse(key, value)
