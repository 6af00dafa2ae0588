import numpy as np
import pytest
import torch

from paceline import Plan, Run


@pytest.mark.parametrize(("script", "plan", "said"), [(42, 0, 1), (42, 42, 0), (0, 0, 0)])
def test_a_seed_that_reaches_torch_but_not_the_plan_is_pointed_out_once(
    script, plan, said, tmp_path, capsys
):
    for _ in range(2):
        torch.manual_seed(script)
        with Run(tmp_path, Plan(range(4), batch_size=1, seed=plan), {}) as run:
            list(run.take(1))
    assert capsys.readouterr().err.count("Plan(..., seed=42)") == said


def test_a_script_that_seeds_nothing_hears_nothing_of_seeds(capsys):
    torch.seed()
    with Run(None, Plan(range(4), batch_size=1), {}):
        assert "seed" not in capsys.readouterr().err


@pytest.mark.parametrize("layer", [torch.nn.Linear(2, 1), torch.nn.Conv1d(1, 1, 1)])
def test_float64_data_is_named_as_the_cause_with_a_remedy_that_works(layer):
    def outputs(x):
        with Run(None, Plan({"x": x}, batch_size=2), {}) as run:
            return [layer(step.batch["x"]) for step in run]

    x = np.zeros((4, 1, 2))
    with pytest.raises(RuntimeError, match=r'x.astype\("float32"\)'):
        outputs(x)
    assert len(outputs(x.astype("float32"))) == 2
