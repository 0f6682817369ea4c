"""Inference with a trained model, and its export. Nothing here imports the trainer."""
