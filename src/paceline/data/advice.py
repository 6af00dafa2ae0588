"""What a run tells its user about two mistakes that are no error in the plan itself."""

from typing import Any

import torch

from paceline.data.collate import fields


def on_seed(plan_seed: int) -> str | None:
    """A line for a script that has seeded torch, and left the plan at its default seed."""
    # Unless it is seeded, torch starts from 64 random bits.
    if plan_seed or not 0 < (seed := torch.initial_seed()) < 2**32:
        return None
    return (
        f"torch is seeded with {seed}, but the order of the samples and dropout follow the plan's "
        f"seed, which is 0; to vary them too, pass Plan(..., seed={seed})"
    )


def on_error(error: BaseException, batch: Any) -> str | None:
    """A note for torch's error when a batch of float64 meets weights of float32."""
    is_about_double = isinstance(error, RuntimeError) and "double" in str(error).lower()
    if not (is_about_double and _has_float64(batch)):
        return None
    return (
        "The batch holds float64, the default of NumPy and pandas, and a model's weights are "
        'float32 by default. Convert the data before making the plan, as with x.astype("float32").'
    )


def _has_float64(batch: Any) -> bool:
    if isinstance(batch, torch.Tensor):
        return batch.dtype == torch.float64
    return any(map(_has_float64, (fields(batch) or {}).values()))
