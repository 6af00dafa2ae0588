"""A run's metrics as TensorBoard scalars."""

import time
from os import PathLike
from pathlib import Path
from typing import Any

from paceline.store.extras import missing_extra

try:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter
except ModuleNotFoundError as error:
    raise ImportError(missing_extra("TensorBoardSink", "tensorboard")) from error

__all__ = ["TensorBoardSink"]


class TensorBoardSink:
    """Writes a run's metrics as TensorBoard scalars. Steps that a resume repeats are replaced.

    Args:
        log_dir: The directory for the event files. It is created if needed.

    >>> plan = Plan(torch.arange(10.0), batch_size=2)
    >>> with Run("runs/board", plan, {}, sinks=[TensorBoardSink("runs/board/events")]) as run:
    ...     for step in run:
    ...         run.log(mean=step.batch.mean())
    >>> len(list((run.path / "events").iterdir()))
    1
    """

    def __init__(self, log_dir: str | PathLike[str]) -> None:
        self._log_dir = Path(log_dir).absolute()
        self._file: Any = None
        self._last_step: int | None = None

    def __repr__(self) -> str:
        return f"TensorBoardSink({str(self._log_dir)!r})"

    def write(self, rows: list[dict[str, Any]]) -> None:
        """Add these rows, in place of all that was written for their steps and later ones."""
        if self._file is None:
            self._open()
        for row in rows:
            step = row["step"]
            if self._last_step is None or step <= self._last_step:
                # At this mark, TensorBoard purges what it has read from this step on.
                self._add(step=step, session_log={"status": "START"})
            scalars = [{"tag": k, "simple_value": v} for k, v in row.items() if k != "step"]
            self._add(step=step, summary={"value": scalars})
            self._last_step = step
        self._file.flush()  # a checkpoint may follow, and a resume would not send these again

    def close(self) -> None:
        """Close the event file. A later `write` starts another."""
        if self._file is not None:
            self._file.close()
        self._file = self._last_step = None

    def _open(self) -> None:
        self._log_dir.mkdir(parents=True, exist_ok=True)
        # Files are read in the order of their names. TensorBoard's own writer names them by whole
        # seconds and the process id, which can put a quick restart before what it replaces.
        name = f"events.out.tfevents.{time.time():.6f}.paceline"
        self._file = RecordWriter((self._log_dir / name).open("xb"))
        self._add(file_version="brain.Event:2")

    def _add(self, **fields: Any) -> None:
        self._file.write(Event(wall_time=time.time(), **fields).SerializeToString())
