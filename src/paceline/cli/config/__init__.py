"""From YAML files to a checked `Config`. No data is loaded here, and no model made."""

from paceline.cli.config.files import load

__all__ = ["load"]
