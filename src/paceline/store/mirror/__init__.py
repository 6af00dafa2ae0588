"""A copy of a run's folder at any fsspec URL."""

from paceline.store.mirror.background import Mirror

__all__ = ["Mirror"]
