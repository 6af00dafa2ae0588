"""Hugging Face's Trainer, and TRL's trainers, inside a run."""

from paceline.store.extras import missing_extra

try:
    import accelerate  # noqa: F401
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        missing_extra("paceline.integrations.transformers", "transformers")
    ) from error

from paceline.integrations.transformers.training import train

__all__ = ["train"]
