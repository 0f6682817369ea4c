"""Re-identification: galleries, search, calibration, evaluation and report content."""
