from collections import Counter, deque

import numpy as np
import torch
from support import same
from support.training import make_plan
from torch import nn

from paceline import Run


def test_the_scripts_own_names_for_what_is_in_a_plain_dict_outlast_every_resume(tmp_path):
    def stretch(path, steps):
        seen, recent, tags, counts = [], deque(maxlen=2), set(), Counter()
        total, table, constant = torch.zeros(()), np.zeros(3), torch.ones(1).expand(3)
        named = dict(seen=seen, recent=recent, tags=tags, total=total, constant=constant)
        mine = {
            **named,
            "sparse": torch.eye(2).to_sparse(),
            "deep": {"counts": counts, "table": table},
        }
        with Run(path, make_plan(), {"mine": mine}) as run:
            for step in run.take(steps):
                seen.append(step.index)
                recent.append(step.index)
                tags.add(step.epoch)
                counts[step.epoch] += 1
                table[step.epoch] += total.add_(step.index).item()
        return [seen, recent, tags, counts, total, table]

    stretch(tmp_path, 2)
    stretch(tmp_path, 5)
    assert same(stretch(tmp_path, 99), stretch(None, 99))


def test_what_the_loop_replaced_in_a_plain_dict_is_not_written_into(tmp_path):
    for _ in range(3):
        first, classes = {"weight": torch.zeros(2)}, [0, 1]
        mine = {"best": first, "classes": classes, "weight": first["weight"]}
        with Run(tmp_path, make_plan(), {"mine": mine}) as run:
            assert same([first, classes], [{"weight": torch.zeros(2)}, [0, 1]])
            for step in run.take(1):
                mine["weight"] = mine["weight"] + 1
                mine["best"], mine["classes"] = {"weight": mine["weight"] * 2}, [step.index]
    assert same(mine["best"], {"weight": torch.full((2,), 6.0)})


def test_parameters_in_a_plain_dict_stay_those_of_the_optimizer(tmp_path):
    for _ in range(2):
        mine = {"scale": nn.Parameter(torch.zeros(())), "more": [nn.Parameter(torch.zeros(()))]}
        optimizer = torch.optim.SGD([mine["scale"], *mine["more"]], lr=1)
        with Run(tmp_path, make_plan(), {"mine": mine, "optimizer": optimizer}) as run:
            for _ in run.take(3):
                (mine["scale"] - mine["more"][0]).backward()
                optimizer.step()
                optimizer.zero_grad()
    assert (mine["scale"].item(), mine["more"][0].item()) == (-6, 6)
