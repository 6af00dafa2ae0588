import tracemalloc
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from support import same
from support.resuming import assert_resumes
from support.training import make_plan, make_state, update
from torch import nn

import paceline
from paceline import Run


def test_plain_dicts_and_numpy_values_round_trip_in_place(tmp_path):
    values = {
        "array": np.arange(6, dtype=np.uint16).reshape(2, 3),
        "scalar": np.float64(0.1),
        "texts": np.array(["a", "bc"]),
        "nested": [(1, b"x"), {np.int64(3): None}, {"__paceline__": 1}],
        "collections": [{1, 2}, deque([1], maxlen=2), Counter("aab"), defaultdict(list, a=[1])],
        "generator": np.random.default_rng(1).bit_generator.state,
        "tensor": torch.ones(2, dtype=torch.bfloat16),
    }
    with Run(tmp_path, make_plan(), {"mine": values}):
        pass
    mine = {"stale": 1}
    with Run(tmp_path, make_plan(), {"mine": mine}):
        assert same(mine, values) and mine["collections"][1].maxlen == 2


def test_conjugate_and_negative_views_and_masked_arrays_come_back_unchanged(tmp_path):
    z = torch.tensor([1 + 2j, 3 - 4j])
    masked = np.ma.array([1.0, 2.0], mask=[False, True], fill_value=7, hard_mask=True)
    with Run(
        tmp_path, make_plan(), {"mine": {"z": [z, z.conj(), z.imag, z.conj().imag], "m": masked}}
    ):
        pass
    mine = {"m": (kept := np.ma.array([0.0, 0.0], mask=[True, False], hard_mask=True))}
    paceline.load(tmp_path, {"mine": (fresh := {})})
    paceline.load(tmp_path, {"mine": mine})
    assert [t.tolist() for t in mine["z"]] == [[1 + 2j, 3 - 4j], [1 - 2j, 3 + 4j], [2, -4], [-2, 4]]
    for array in (kept, fresh["m"]):
        assert (array.data.tolist(), array.filled().tolist()) == ([1, 2], [1, 7])
        assert array.hardmask


def cyclic(inner):
    inner.append(inner) if isinstance(inner, list) else inner.update(again=inner)
    return inner


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([Path("x")], r"\[0\] is a \w*Path"),
        (np.zeros(2, [("a", int)]).view(np.recarray), " is a recarray"),
        (torch.empty(2, device="meta"), " is on the meta device"),
        (cyclic([1]), r"\[1\] is a list that holds itself"),
        (cyclic({}), r"\['again'\] is a dict that holds itself"),
    ],
)
def test_what_cannot_be_saved_is_refused_on_entering_with_nothing_written(tmp_path, value, message):
    state = {"mine": {"x": value}}
    with pytest.raises((TypeError, ValueError), match=r"state\['mine'\]\['x'\]" + message):
        Run(tmp_path / "run", make_plan(), state).__enter__()
    assert not list(tmp_path.iterdir())
    with Run(None, make_plan(), state) as run:
        assert len(list(run)) == 12


def test_entering_copies_no_weights(tmp_path):
    # Copies of this size are made by NumPy, which reports to tracemalloc.
    state = {"model": nn.Linear(1024, 1024), "mine": {"table": np.zeros(2**19)}}
    tracemalloc.start()
    try:
        with Run(tmp_path, make_plan(), state, progress=False):
            entering = tracemalloc.get_traced_memory()[1]
        assert entering < 2**22 < tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_lazy_layers_resume_whether_they_were_used_or_not(tmp_path):
    def make(plan):
        state = make_state(plan)
        state["spare"] = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
        return state

    def body(run, step):
        update(run, step)
        if step.index >= 5:
            run.log(spare=run.state["spare"](step.batch[0])[0, 0])

    assert_resumes(tmp_path, make, body)
