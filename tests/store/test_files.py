import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.store import journal, metrics
from paceline.store.metrics import spreadsheet


def rows_in(path, since=0):
    return [row for chunk in metrics.read(path, since) for row in chunk]


@given(
    st.sets(st.integers(0, 99)), st.integers(0, 100), st.sampled_from([b"", b'{"st', b"\0" * 99])
)
def test_metrics_are_found_and_rewound_at_any_step_whatever_the_torn_end(
    tmp_path_factory, steps, at, torn
):
    path = tmp_path_factory.mktemp("metrics") / "metrics.jsonl"
    rows = [{"step": step, "x" * (step % 7 * 9 + 1): step} for step in sorted(steps)]
    metrics.Writer(path, 0).append(rows)
    path.write_bytes(path.read_bytes() + torn)
    assert rows_in(path, at) == [row for row in rows if row["step"] >= at]
    metrics.Writer(path, at).append([{"step": at}])
    kept = [row for row in rows if row["step"] < at]
    assert list(map(json.loads, path.read_text().splitlines())) == [*kept, {"step": at}]


def test_a_corrupt_line_in_the_middle_costs_only_itself(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text('{"step":0}\n{"step":1}\r\n\n{"st#p\n{"step":3}\n{"step":4}\n')
    metrics.Writer(path, 4)
    with pytest.warns(UserWarning, match="corrupt lines"):
        assert rows_in(path) == [{"step": 0}, {"step": 1}, {"step": 3}]


def test_names_that_look_like_formulas_stay_text(tmp_path):
    metrics.Writer(tmp_path / "m", 0).append(
        [{"step": 0, "epoch": 0, "+a": -1, " @b": 2, "c-d": 3}]
    )
    spreadsheet.write(tmp_path / "m", file := io.StringIO())
    assert file.getvalue().splitlines() == ["step,epoch,'+a,' @b,c-d", "0,0,-1,2,3"]


def test_the_journal_drops_a_torn_end_and_names_a_corrupt_line(tmp_path):
    path = tmp_path / "journal.jsonl"
    path.write_text('{"step": 0, "event": "start"}\n{"step": 3, "ev')
    journal.Journal(path).commit({"step": 1, "event": "pause"})
    assert [entry["event"] for entry in journal.read(path)] == ["start", "pause"]
    path.write_text(path.read_text() + "oops\n")
    with pytest.raises(ValueError, match="line 3 of"):
        journal.read(path)


@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 5), st.sampled_from(["a", "=b", "c\n"])))
)
def test_a_csv_that_is_extended_equals_one_that_is_written_afresh(tmp_path_factory, stretches):
    folder, step = tmp_path_factory.mktemp("csv"), 0
    for number, (back, count, name) in enumerate(stretches):
        step = max(step - back // 3, 0)
        writer = metrics.Writer(folder / "m", step)
        spreadsheet.forget_from(folder / "csv", step)
        steps = range(max(step - back % 2, 0), step := step + count)  # may add to the last row
        writer.append([{"step": at, "epoch": 0, name: number} for at in steps])
        spreadsheet.refresh(folder / "m", folder / "csv")
        spreadsheet.write(folder / "m", afresh := io.StringIO())
        assert (folder / "csv").read_bytes().decode() == afresh.getvalue()


@pytest.mark.parametrize(
    ("edit", "rewritten"),
    [(bytes, False), (lambda b: b.replace(b",", b";"), True), (lambda b: b[:-2], False)],
)
def test_only_a_csv_that_was_edited_is_written_from_its_start(tmp_path, edit, rewritten):
    writer, target = metrics.Writer(tmp_path / "m", 0), tmp_path / "csv"
    writer.append([{"step": step, "epoch": 0} for step in range(3)])
    spreadsheet.refresh(tmp_path / "m", target)
    target.write_bytes(edit(target.read_bytes()))
    file = target.stat().st_ino
    writer.append([{"step": 3, "epoch": 1}])
    spreadsheet.refresh(tmp_path / "m", target)
    assert target.read_text().split() == ["step,epoch", "0,0", "1,0", "2,0", "3,1"]
    assert (target.stat().st_ino != file) == rewritten
