"""The stages of a run. They return dataclasses, and their callers print the summaries."""
