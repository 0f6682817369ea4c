"""Errors, logging, atomic file writes, cache limits and process settings."""
