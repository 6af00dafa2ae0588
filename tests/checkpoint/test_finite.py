import math

import pytest
import torch
from torch import nn

from paceline import Control, Plan, Run
from paceline.checkpoint.user_state import UserState


@pytest.mark.filterwarnings("ignore:.*finite")
def test_the_newest_finite_checkpoint_outlasts_keep_and_a_resume(tmp_path):
    for steps in (22, 18):
        model, plan = nn.Linear(1, 1), Plan(range(40), batch_size=1)
        with Run(tmp_path, plan, {"model": model}, checkpoint="4 steps", keep=3) as run:
            for step in run.take(steps):
                model.weight.data *= math.nan if step.index == 10 else 1
    assert [each.step for each in Control(tmp_path).checkpoints()] == [40, 36, 32, 8]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex64])
def test_only_what_training_has_made_nan_or_infinite_counts(dtype):
    largest = torch.finfo(dtype).max
    values = {"large": [largest] * 4, "masked": [0, -math.inf], "empty": []}
    model = nn.ParameterDict({n: torch.tensor(v, dtype=dtype) for n, v in values.items()})
    norm = nn.BatchNorm1d(1)
    user = UserState(dict(model=model, norm=norm, lazy=nn.LazyBatchNorm1d()), None)
    user.enter(saves=False)
    assert user.is_finite()
    changes = (model["large"], math.inf), (model["masked"], math.nan), (norm.running_var, math.nan)
    for tensor, value in changes:
        tensor.data[0] = value
        assert not user.is_finite()
        tensor.data[0] = 0
