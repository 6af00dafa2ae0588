import math
import re

import pytest
import torch
from torch.utils.data import DataLoader

from paceline import Plan, Run


def test_a_run_shows_its_curves_and_keeps_names_as_text(tmp_path):
    with Run(tmp_path, Plan(torch.arange(1000), batch_size=1), {}, progress=False) as run:
        for step in run:
            run.log(**{"<b>loss": 1 / (step.index + 1)}, flat=2, broken=math.nan)
    page = run._repr_html_()
    assert repr(run) == f"<Run in {tmp_path}: finished at step 1000 of 1000>"
    assert "&lt;b&gt;loss <b>0.001</b>" in page and "broken <b>nan</b>" in page
    falling, flat = (
        [float(point.split(",")[1]) for point in line.split()]
        for line in re.findall(r'points="([^"]*)"', page)
    )
    assert len(falling) == 240 and falling == sorted(falling) and len(set(flat)) == 1


def test_a_run_is_refused_as_a_dataset():
    run = Run(None, Plan(torch.arange(4), batch_size=2), {})
    with run, pytest.raises(TypeError, match="not a dataset"):
        next(iter(DataLoader(run, sampler=[0])))
