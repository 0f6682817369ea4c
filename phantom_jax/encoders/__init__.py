"""Backbones with their preprocessing and pretrained weights."""
