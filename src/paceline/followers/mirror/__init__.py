"""A copy of a run's folder at any fsspec URL."""

from paceline.followers.mirror.background import Mirror

__all__ = ["Mirror"]
