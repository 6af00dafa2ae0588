"""A plan under a stock Lightning Trainer."""

try:
    import lightning.pytorch  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError('PlanDataModule needs: pip install "paceline[lightning]"') from error

from paceline.integrations.lightning.module import PlanDataModule

__all__ = ["PlanDataModule"]
