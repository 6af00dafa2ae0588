"""The release, which each run folder records."""

__version__ = "0.1.0"
