"""Split assignment, near-duplicate detection, label noise and batch sampling."""
