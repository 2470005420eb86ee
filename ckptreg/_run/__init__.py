"""A run directory: which files it has, and the order in which they may change."""
