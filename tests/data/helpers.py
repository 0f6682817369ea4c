from phantom_jax.config.options import Options
from phantom_jax.data.loading import load_training_data
from phantom_jax.tasks.registry import get_task


def load_dataset(path, task="classification", previous_table=None, **data_options):
    """Loads `path` with the given `data.*` options, at 8x8 pixels by default."""
    data_options = {"path": path, "image_size": (8, 8)} | data_options
    values = {f"data.{key}": value for key, value in data_options.items()}
    options = Options.from_flat_dict(values | {"task": task})
    return load_training_data(options, get_task(task), previous_table=previous_table)
