import numpy as np
import pytest
import torch

from paceline import Plan
from paceline.data import advice


def test_a_seed_that_reaches_torch_but_not_the_plan_is_pointed_out():
    torch.manual_seed(42)
    assert "Plan(..., seed=42)" in advice.on_seed(0) and advice.on_seed(42) is None
    torch.manual_seed(0)
    assert advice.on_seed(0) is None
    torch.seed()
    assert advice.on_seed(0) is None


@pytest.mark.parametrize("layer", [torch.nn.Linear(2, 1), torch.nn.Conv1d(1, 1, 1)])
def test_float64_data_is_named_as_the_cause_with_a_remedy_that_works(layer):
    x = np.zeros((4, 1, 2))
    batch = Plan({"x": x}, batch_size=2).batch(0)
    with pytest.raises(RuntimeError) as caught:
        layer(batch["x"])
    assert 'x.astype("float32")' in advice.on_error(caught.value, batch)
    cured = Plan({"x": x.astype("float32")}, batch_size=2).batch(0)
    assert layer(cured["x"]).isfinite().all() and advice.on_error(caught.value, cured) is None
