from hypothesis import given
from hypothesis import strategies as st

from paceline.dashboard.entries import Entries
from paceline.store.steering import events

KEYS = st.sampled_from(["opt.lr", "opt.0.lr", "opt.1.lr", "noise"])


def told(*entries):
    (found := Entries()).add([dict(entry) for entry in entries])
    return found


def setting(step, by="outside", **values):
    return {"step": step, "event": "set", "by": by, "values": values}


@given(st.lists(st.tuples(st.integers(0, 4), st.sets(KEYS, min_size=1, max_size=1))))
def test_what_is_not_marked_as_superseded_is_what_a_resume_applies(sets):
    entries = [setting(step, **dict.fromkeys(keys, n)) for n, (step, keys) in enumerate(sets)]
    holding = {
        (entry["step"], *item)
        for entry in told(*entries).all
        for item in entry["values"].items()
        if item[0] not in entry.get("superseded", ())
    }
    ahead = events.fold(events.parsed(entries)).settings_ahead
    assert holding == {(step, *item) for step, values in ahead for item in values.items()}


def test_a_resume_undoes_what_the_loop_set_after_its_checkpoint_and_keeps_the_rest():
    found = told(
        setting(2, "loop", a=1),
        setting(7, "loop", a=2),
        setting(8, b=3),
        {"step": 5, "event": "start"},
    )
    assert [entry.get("undone", False) for entry in found.all] == [False, True, False, False]
    assert [mark["step"] for mark in found.marks(0, 9) if mark["kind"] == "set"] == [2, 8]


def test_skips_and_abandoned_stretches_are_marked_where_they_lie():
    found = told(
        {"step": 90, "event": "skip", "steps": [[40, 42]]},
        {"step": 90, "event": "rewind", "to": 30},
    )
    spans = [(mark["kind"], mark["step"], mark["stop"]) for mark in found.marks(0, 99)]
    assert spans == [("skip", 40, 42), ("abandoned", 30, 90)]
