"""HTML reports, summary lines and result tables."""
