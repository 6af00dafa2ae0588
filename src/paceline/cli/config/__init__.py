"""From YAML files to a checked `Config`. None of the user's targets is called here."""

from paceline.cli.config.files import load

__all__ = ["load"]
