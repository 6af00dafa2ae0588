"""A run under `paceline verify`: it goes to a scratch folder, is recorded, and is cut short."""

from paceline.rerun.trial.trial import Trial

__all__ = ["Trial"]
