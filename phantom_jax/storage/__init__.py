"""On-disk formats: the run directory, checkpoints, saved models and their migrations."""
