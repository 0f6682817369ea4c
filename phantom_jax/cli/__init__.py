"""The argument parser, and one module with a `run` function for each command."""
