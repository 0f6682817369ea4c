"""Image tables, datasets and label corrections."""
