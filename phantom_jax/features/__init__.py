"""Feature extraction, and the feature cache keyed by content digest."""
