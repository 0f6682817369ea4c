"""Settings, config files, and the request that identifies a run."""

from phantom_jax.config.loading import base_config, load_config, make_config, run_config_file

__all__ = ["base_config", "load_config", "make_config", "run_config_file"]
