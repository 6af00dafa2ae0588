import math
import os
import signal
from functools import partial

import pytest
import torch
from support.processes import started
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from paceline import Plan, Run
from paceline.integrations.tensorboard import TensorBoardSink


def shown(reader, name):
    """(step, value) as TensorBoard's own reader gives them to its charts."""
    return [(e.step, make_ndarray(e.tensor_proto).item()) for e in reader.Reload().Tensors(name)]


def train(path, attempt, end=None):
    plan, sink = Plan(torch.arange(8), batch_size=1, epochs=2), TensorBoardSink(path / "events")
    with Run(path, plan, {}, sinks=[sink]) as run:
        for _ in run.take(10 - run.next_step):
            run.log(attempt=attempt)
        run.snapshot()  # between steps, it is on disk when the call returns
        for step in run:
            run.log(attempt=attempt)
            if step.index == 13 and end:
                # The run sends rows when it pleases, so send those past the checkpoint for it.
                sink.write([row for row in run.history() if row["step"] >= 10])
                end()


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise SystemExit(3)


@pytest.mark.parametrize(("end", "status"), [(kill, -signal.SIGKILL), (fail, 3)])
def test_each_step_shows_once_after_a_resume(end, status, tmp_path):
    with started(partial(train, tmp_path, 1, end)) as process:
        assert process.exit_code() == status
    watching = EventAccumulator(str(tmp_path / "events"))
    assert shown(watching, "attempt") == [(step, 1) for step in range(14)]

    train(tmp_path, 2)
    expected = [(step, 1 if step < 10 else 2) for step in range(16)]
    assert shown(watching, "attempt") == expected
    assert shown(EventAccumulator(str(tmp_path / "events")), "attempt") == expected


def test_a_value_logged_after_a_step_was_sent_does_not_double_that_step(tmp_path):
    plan = Plan(torch.arange(3), batch_size=1)
    for name in ("first", "second"):  # the second time, the run is finished
        with Run(tmp_path, plan, {}, sinks=[TensorBoardSink(tmp_path / "events")]) as run:
            for step in run:
                run.log(loss=step.index)
            run.log(**{name: 7})
    reader = EventAccumulator(str(tmp_path / "events"))
    assert shown(reader, "loss") == [(0, 0), (1, 1), (2, 2)]
    assert shown(reader, "first") == shown(reader, "second") == [(2, 7)]


def test_many_quick_restarts_are_read_in_order_even_after_a_torn_record(tmp_path):
    sink = TensorBoardSink(tmp_path)
    for attempt in range(12):
        sink.write([{"step": attempt + ahead, "loss": attempt} for ahead in range(3)])
        sink.close()
    first = min(tmp_path.iterdir())
    first.write_bytes(first.read_bytes()[:-5])
    expected = [(step, min(step, 11)) for step in range(14)]
    assert shown(EventAccumulator(str(tmp_path)), "loss") == expected


def test_any_number_that_a_run_logs_can_be_written(tmp_path):
    sink = TensorBoardSink(tmp_path)
    values = [2**70, 1e300, -math.inf, math.nan]
    sink.write([{"step": step, "a/b c": value} for step, value in enumerate(values)])
    sink.close()
    read = [value for _, value in shown(EventAccumulator(str(tmp_path)), "a/b c")]
    assert read == pytest.approx([2**70, math.inf, -math.inf, math.nan], nan_ok=True)


def test_nothing_is_created_before_the_first_write(tmp_path):
    TensorBoardSink(tmp_path / "events").close()
    assert list(tmp_path.iterdir()) == []
