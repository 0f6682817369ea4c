"""Estimators on arrays: the probe, calibration, label issues and open-set thresholds."""
