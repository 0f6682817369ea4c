"""The options that a command requests, and which of them the user set explicitly."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from phantom_jax.config.loading import ConfigFile, get_base_name, load_config
from phantom_jax.config.options import Options
from phantom_jax.config.settings import flatten_config


class Request(NamedTuple):
    """The identity of a run. Resuming the run requires a compatible request.

    Attributes:
        config: The options, with every "auto" unresolved.
        base: The built-in config that they extend, or "" for the defaults. Its values may change
            between releases.
        explicit_keys: The keys that the user set, by a flag or in a config file.
    """

    config: Options
    base: str
    explicit_keys: frozenset[str]


def make_request(config: str | ConfigFile, overrides: Mapping[str, Any] | None = None) -> Request:
    """Loads a config, and records which keys the user set.

    Args:
        config: A config file, or its name or path. The explicit keys of a user's file are those
            that differ from the built-in config that it loaded, or else from the defaults.
        overrides: Values by dotted key. All of their keys are explicit.
    """
    config_file = ConfigFile(config) if isinstance(config, str) else config
    loaded = config_file.load(overrides)
    options, base = Options.from_config(loaded), get_base_name(loaded)
    explicit_keys = set(overrides or ())
    if not config_file.is_builtin:
        inherited = flatten_config(load_config(base)) if base else Options().to_flat_dict()
        file_values = flatten_config(config_file.config)
        explicit_keys |= {key for key, value in file_values.items() if value != inherited[key]}
    return Request(options, base, frozenset(explicit_keys))
