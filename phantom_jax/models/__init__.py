"""Flax modules for the network and its heads."""
