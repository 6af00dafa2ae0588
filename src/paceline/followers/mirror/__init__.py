"""A copy of a run's folder at any fsspec URL."""
