"""Evaluation metrics and similarity search on arrays."""
