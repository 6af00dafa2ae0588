"""The release, which each run folder records."""

__version__ = "0.3.0"
