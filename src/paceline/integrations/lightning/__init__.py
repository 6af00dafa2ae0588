"""A plan under a stock Lightning Trainer."""

from paceline.store.extras import missing_extra

try:
    import lightning.pytorch  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(missing_extra("PlanDataModule", "lightning")) from error

from paceline.integrations.lightning.module import PlanDataModule

__all__ = ["PlanDataModule"]
