"""A run's metrics, texts and images in TensorBoard's event files."""

import os
import re
import struct
import textwrap
import time
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from paceline.followers.tracker import RunInfo
from paceline.store import metrics
from paceline.store.extras import missing_extra
from paceline.store.media_log import Media
from paceline.store.secrets import masked

try:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter
except ModuleNotFoundError as error:
    raise ImportError(missing_extra("TensorBoardSink", "tensorboard")) from error

__all__ = ["TensorBoardSink"]


class TensorBoardSink:
    """Writes a run's metrics as TensorBoard scalars. Steps that a resume repeats are replaced.

    Texts and images from `run.show` are written too.

    Args:
        log_dir: The local directory for the event files. It is created if needed.

    >>> plan = Plan(torch.arange(10.0), batch_size=2)
    >>> with Run("runs/board", plan, {}, sinks=[TensorBoardSink("runs/board/events")]) as run:
    ...     for step in run:
    ...         run.log(mean=step.batch.mean())
    >>> len(list((run.path / "events").iterdir()))
    1
    """

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(log_dir)):
            raise ValueError(
                f"log_dir is the URL {masked(os.fspath(log_dir))}, but TensorBoardSink writes only "
                "to a file system; give a local path"
            )
        self._log_dir = Path(log_dir).expanduser().absolute()
        self._file: Any = None
        self._suffix = "paceline"  # with the run's id, it tells the run's own files from others
        self._last: dict[str, Any] | None = None  # the last row in the files

    def __repr__(self) -> str:
        return f"TensorBoardSink({str(self._log_dir)!r})"

    def write(self, rows: list[dict[str, Any]]) -> None:
        """Add these rows, in place of all that was written for their steps and later ones."""
        for row in rows:
            step, last, new = row["step"], self._last, row
            if last is not None and step == last["step"] and _holds(row, last):
                new = {name: value for name, value in row.items() if name not in last}
            elif last is None or step <= last["step"]:
                self._go_back(step)
            if scalars := [{"tag": k, "simple_value": v} for k, v in new.items() if k != "step"]:
                self._add(step=step, summary={"value": scalars})
            self._last = row
        self._flush()

    def close(self) -> None:
        """Close the event file. A later `write` starts another."""
        file, self._file, self._last = self._file, None, None
        if file is not None:
            file.close()

    def _attach(self, run: RunInfo, start: int) -> int:
        """Cut the abandoned steps off the files, for the default loader ignores marks."""
        self.close()
        self._suffix = f"paceline-{run.id}"
        paths = sorted(self._log_dir.glob(f"*.tfevents.*.{self._suffix}"))
        first = min(start, _first_to_redo(paths, run))
        for path in paths:
            ends = (
                at for at, event in _events(path) if event.summary.value and event.step >= first
            )
            if (end := next(ends, None)) is not None:
                os.truncate(path, end)
        self._go_back(first)
        self._flush()
        self._last = {"step": first - 1}
        return first

    def _show(self, item: Media) -> None:
        value: dict[str, Any] = {"tag": item.name}
        if isinstance(item.value, str):
            # TensorBoard renders Markdown, and leaves an indented block as it is.
            text = textwrap.indent(item.value, "    ", lambda _: True).encode()
            value["tensor"] = {"dtype": "DT_STRING", "string_val": [text]}
            value["metadata"] = {"plugin_data": {"plugin_name": "text"}}
        else:
            width, height = struct.unpack_from(">II", item.value, 16)  # in a PNG's first chunk
            value["image"] = {"width": width, "height": height, "encoded_image_string": item.value}
        self._add(step=item.step, summary={"value": [value]})
        self._flush()

    def _go_back(self, step: int) -> None:
        """At this mark, the loader of `--load_fast=false` drops what it has from this step on."""
        self._add(step=step, session_log={"status": "START"})

    def _add(self, **fields: Any) -> None:
        if self._file is None:
            self._log_dir.mkdir(parents=True, exist_ok=True)
            # Files are read in the order of their names. TensorBoard's own writer names them by
            # whole seconds and the process id, which can put a restart before what it replaces.
            name = f"events.out.tfevents.{time.time():.6f}.{self._suffix}"
            self._file = RecordWriter((self._log_dir / name).open("xb"))
            self._add(file_version="brain.Event:2")
        self._file.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def _flush(self) -> None:
        if self._file is not None:
            self._file.flush()


def _first_to_redo(paths: list[Path], run: RunInfo) -> int:
    """The first step at which the files differ from the run, or else their last, which a kill may
    have cut short. They can be of steps that were abandoned while no sink was there to notice."""
    assert run.folder is not None
    rows = chain.from_iterable(metrics.read(run.folder.metrics))
    row: dict[str, Any] = {"step": -1}
    for _, event in chain.from_iterable(map(_events, paths)):
        if held := {
            v.tag: v.simple_value for v in event.summary.value if v.HasField("simple_value")
        }:
            before = row["step"]
            row = row if event.step == before else next(rows, {"step": before + 1})
            if row["step"] != event.step or not _holds(row, held):
                return int(min(row["step"], event.step))
    return max(int(row["step"]), 0)


def _holds(row: dict[str, Any], earlier: dict[str, Any]) -> bool:
    """Whether a row has all values of an earlier one, as an event file stores them."""

    def stored(values: dict[str, Any]) -> bytes:
        scalars = [{"simple_value": values.get(name)} for name in earlier]
        return bytes(Event(summary={"value": scalars}).SerializeToString())

    return stored(row) == stored(earlier)


def _events(path: Path) -> Iterator[tuple[int, Any]]:
    """Each complete record's place and event. A record is a length, the event, and checksums."""
    with open(path, "rb") as file:
        while len(head := file.read(12)) == 12:
            size = int.from_bytes(head[:8], "little")
            if not size or len(rest := file.read(size + 4)) < size + 4:
                return
            yield file.tell() - size - 16, Event.FromString(rest[:size])
