import math
import os
import signal
import subprocess
from functools import partial

import grpc
import pytest
import tensorboard_data_server
import torch
from support import until
from support.processes import started
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.context import RequestContext
from tensorboard.data import grpc_provider
from tensorboard.util.tensor_util import make_ndarray

from paceline import Plan, Run
from paceline.integrations.tensorboard import TensorBoardSink


def shown(reader, name):
    """(step, value) as TensorBoard's own reader gives them to its charts."""
    events = reader.Tensors(name) if name in reader.Reload().Tags()["tensors"] else []
    return [(event.step, make_ndarray(event.tensor_proto).item()) for event in events]


def train(path, attempt, end=None):
    plan, sink = Plan(torch.arange(8), batch_size=1, epochs=2), TensorBoardSink(path / "events")
    with Run(path, plan, {}, sinks=[sink]) as run:
        for _ in run.take(10 - run.next_step):
            run.log(attempt=attempt)
        run.snapshot()  # between steps, it is on disk when the call returns
        for _ in run.take(4):
            run.log(attempt=attempt)
        if end:
            until((path / "events").exists)
            reader = EventAccumulator(str(path / "events"))
            until(lambda: list(run.take(0)) or len(shown(reader, "attempt")) == 14)
        for _ in run:
            if end:
                end()
            run.log(attempt=attempt)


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


def test_a_url_is_refused(tmp_path):
    for given in ("s3://bucket/board", type(tmp_path)("gs://bucket/board")):
        with pytest.raises(ValueError, match="writes only to a file system"):
            TensorBoardSink(given)


def by_default_loader(folder, name):
    """(step, value) from the data server that `tensorboard --logdir` starts, on loopback."""
    if not (binary := tensorboard_data_server.server_binary()):
        pytest.skip("TensorBoard has no data server for this platform")
    port = folder / "port"
    options = ["--host=127.0.0.1", "--port=0", f"--port-file={port}", "--die-after-stdin"]
    with subprocess.Popen([binary, f"--logdir={folder}", *options], stdin=subprocess.PIPE):
        until(lambda: port.exists() and port.read_text().endswith("\n"))
        address = f"127.0.0.1:{port.read_text().strip()}"
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            provider = grpc_provider.GrpcDataProvider(address, grpc_provider.make_stub(channel))
            options = dict(experiment_id="", plugin_name="scalars", downsample=100)
            runs = until(lambda: provider.read_scalars(RequestContext(), **options))
    return [(each.step, each.value) for each in runs["events"][name]]


def test_the_default_loader_shows_no_point_of_an_abandoned_stretch(tmp_path):
    plan, sink = Plan(torch.arange(12), batch_size=1), TensorBoardSink(tmp_path / "events")
    with Run(tmp_path, plan, {}, checkpoint="4 steps", sinks=[sink]) as run:
        for step in run.take(7):
            if step.index % 3 == 0:
                run.log(score=1)
        until((tmp_path / "events").exists)
        reader = EventAccumulator(str(tmp_path / "events"))
        until(lambda: list(run.take(0)) or len(shown(reader, "score")) == 3)
        run.rewind(4)
        for step in run:
            if step.index == 9:
                run.log(score=2)
    assert (
        by_default_loader(tmp_path, "score") == shown(reader, "score") == [(0, 1), (3, 1), (9, 2)]
    )


def test_texts_images_and_rows_show_once_from_before_the_sink_and_across_a_resume(tmp_path):
    plan = Plan(torch.arange(6), batch_size=1)
    for sinks in ([], *([TensorBoardSink(tmp_path / "events")] for _ in range(2))):
        with Run(tmp_path, plan, {}, sinks=sinks) as run:
            for step in run.take(2):
                run.log(loss=step.index)
                run.show(text=f"*{step.index}*\n<b>", image=torch.zeros(3, 4, 5))
    reader = EventAccumulator(str(tmp_path / "events"), size_guidance={"tensors": 0})
    assert shown(reader, "loss") == [(step, step) for step in range(6)]
    assert shown(reader, "text") == [(s, f"    *{s}*\n    <b>".encode()) for s in range(6)]
    assert reader.SummaryMetadata("text").plugin_data.plugin_name == "text"
    images = [(each.step, each.tensor_proto.string_val) for each in reader.Tensors("image")]
    assert [(step, *parts[:2]) for step, parts in images] == [(s, b"5", b"4") for s in range(6)]
