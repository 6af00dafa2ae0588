import io
import random
from collections import Counter, deque, namedtuple
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from support import same
from support.training import make_plan, reseal
from torch import nn

import paceline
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


def in_stretches(path, make, body):
    """The state after three starts, and that of an unbroken run."""
    for where, steps in ((path, 2), (path, 3), (path, 2), (None, 7)):
        state, names = make()
        with Run(where, make_plan(), state) as run:
            for step in run.take(steps):
                body(step.index, **names)
        yield state


@pytest.mark.parametrize("first", ["current", "mine"])
def test_what_is_in_several_places_is_one_object_as_with_torch_save(tmp_path, first):
    def make():
        entries = dict(current={"count": 0}, mine={"replay": [], "table": torch.zeros(3, 2)})
        return {first: entries[first]} | entries, entries

    def body(step, current, mine):
        if step in (0, 3):
            mine |= {"latest": [step], "sum": torch.zeros(()), "row": mine["table"][1 + step // 3]}
            mine["replay"].append((current, mine["latest"], mine["sum"]))
        current["count"] += 1
        mine["latest"].append(step)
        mine["sum"].add_(1), mine["row"].add_(step)

    *_, resumed, unbroken = in_stretches(tmp_path, make, body)
    torch.save(unbroken, file := io.BytesIO())
    assert same(resumed, torch.load(io.BytesIO(file.getvalue())))
    assert resumed["mine"]["replay"][0][0] is resumed["current"]


def test_a_rewind_fills_the_scripts_object_and_not_what_has_replaced_it(tmp_path):
    best, other = torch.zeros(2), torch.ones(2)
    with Run(tmp_path, make_plan(), {"mine": (mine := {"best": best})}) as run:
        run.snapshot()
        for _ in run.take(1):
            mine["best"] = other
        run.rewind(0)
    assert mine["best"] is best and other.tolist() == [1, 1]


GENERATORS = {
    "numpy": (np.random.default_rng, lambda g: g.integers(99, dtype="u4") + g.spawn(1)[0].random()),
    "philox": (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda g: g.normal()),
    "legacy": (np.random.RandomState, lambda g: g.normal()),  # which keeps a second value
    "python": (random.Random, lambda g: g.gauss()),
    "torch": (lambda s: torch.Generator().manual_seed(s), lambda g: torch.randn((), generator=g)),
}


@pytest.mark.parametrize("kind", GENERATORS)
def test_generators_go_on_as_entries_inside_them_and_when_the_loop_made_them(tmp_path, kind):
    new, draw = GENERATORS[kind]

    def make():
        entry, inner = new(0), new(1)
        mine = {"listed": [inner], "draws": []}
        return dict(entry=entry, mine=mine), dict(entry=entry, inner=inner, mine=mine)

    def body(step, entry, inner, mine):
        late = mine.setdefault("late", new(step + 2))
        mine["draws"] += [float(draw(each)) for each in (entry, inner, late)]

    *_, resumed, unbroken = in_stretches(tmp_path, make, body)
    assert resumed["mine"]["draws"] == unbroken["mine"]["draws"]


@dataclass(frozen=True, slots=True)
class Transition:
    reward: float
    pair: tuple


Pair = namedtuple("Pair", "before after")


def test_dataclasses_are_filled_in_place_and_made_again_in_a_list(tmp_path):
    @dataclass
    class Progress:
        best: float = 0.0
        replay: deque = field(default_factory=lambda: deque(maxlen=4))

    def make():
        progress = Progress()
        return {"progress": progress}, {"progress": progress, "replay": progress.replay}

    def body(step, progress, replay):
        progress.best += step
        replay.append(Transition(step / 2, Pair(step, replay[-1].pair.before if step else None)))

    *_, resumed, unbroken = in_stretches(tmp_path, make, body)
    assert resumed == unbroken and type(resumed["progress"].replay[0].pair) is Pair
    with pytest.raises(TypeError, match=r"was saved as a .*Progress of the module"):
        paceline.load(tmp_path, {"progress": {}})


def test_a_folder_cannot_name_any_other_class(tmp_path):
    with Run(tmp_path, make_plan(), {"mine": {}}):
        pass
    record = {"__paceline__": "record", "value": ["random", "Random", {}]}
    torch.save({"mine": {"x": record}}, tmp_path / "checkpoints/step-000000/state.pt")
    reseal(tmp_path / "checkpoints/step-000000")
    with pytest.raises(TypeError, match="has no such dataclass"):
        paceline.load(tmp_path, {"mine": {}})
