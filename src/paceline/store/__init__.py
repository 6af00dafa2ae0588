"""The run folder's format: manifest, journal, metrics, checkpoints and commands. No torch."""
