"""Calibration, label issues, evaluation and report content for classifiers."""
