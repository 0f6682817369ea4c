"""Readers that turn directories, manifests and archives into an image table."""
