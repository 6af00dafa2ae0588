"""Starting the user's command, showing its progress, and seeing that it ends."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.rerun import records
from paceline.rerun.records import Record
from paceline.store.scratch import Instructions
from paceline.store.secrets import masked
from paceline.store.text import printable

_GRACE = 5  # seconds in which a launcher such as torchrun can end its ranks
_POLL = 0.1
_QUIET = 10  # seconds between lines of progress, where they cannot be overwritten
_MOST_LINES = 60

# Runs the script once, with its output going to a file, or else with the terminal. It gives the
# exit status, or None if the script hung.
Launch = Callable[[Instructions, Path | None], int | None]


class Failed(Exception):
    """A start of the script left nothing to compare."""

    def __init__(self, what: str, advice: str, output: str) -> None:
        self.what, self.advice, self.output = masked(what), advice, masked(output)

    def tail(self) -> str:
        """The end of what the script printed."""
        lines = self.output.rstrip().splitlines()
        cut = f"The last {_MOST_LINES} lines of its" if len(lines) > _MOST_LINES else "Its"
        quoted = [f"  | {printable(line.expandtabs())}" for line in lines[-_MOST_LINES:]]
        return "\n".join([f"{cut} output:" if lines else "It printed nothing.", *quoted])


@dataclass(frozen=True)
class Start:
    """What came of one start of the script."""

    records: list[Record]  # by rank
    status: int | None
    output: str

    @property
    def is_complete(self) -> bool:
        """Whether every rank did all that it was to do."""
        return bool(self.records) and all(each.values("status") for each in self.records)

    def failure(self) -> Failed:
        """Why it is not complete, and what to do about it."""
        errors = [error for record in self.records for error in record.values("error")]
        if self.status is None:
            what = "hung, or was too slow"
            advice = "If it needs longer to reach a step, raise --timeout."
        elif "EOFError: EOF when reading a line" in self.output:
            what, advice = "asked for input", "It gets none here. Pass the answer as an argument."
        elif errors or self.status:
            what, advice = (
                f"failed with {errors[0] if errors else f'exit status {self.status}'}",
                "",
            )
        elif self.records:
            what, advice = "ended without closing its Run", "Every rank must run on this machine."
        else:
            what = "never iterated over a paceline Run"
            advice = "It needs a loop such as: with Run(...) as run: for step in run: ..."
        return Failed(what, advice, self.output)


class Script:
    """The user's script, with a scratch folder in which it can be started again and again."""

    def __init__(self, launch: Launch, scratch: Path, protected: Path | None = None) -> None:
        self._launch, self._scratch, self._protected = launch, scratch, protected
        self.runs = scratch / "runs"  # where its runs go
        self.starts = 0

    def forget_runs(self) -> None:
        """Let the next start find no run to resume."""
        if self.runs.exists():
            shutil.rmtree(self.runs)

    def start(self, recorder: str, task: dict[str, Any], *, terminal: bool = False) -> Start:
        self.starts += 1
        folder = self._scratch / f"start-{self.starts}"
        folder.mkdir()
        protected = str(self._protected) if self._protected else None
        given = Instructions(recorder, task, str(self.runs), str(folder), protected)
        output = None if terminal else folder / "output"
        status = self._launch(given, output)
        text = output.read_text(errors="replace") if output else ""
        return Start(records.read(given), status, text)


@contextmanager
def script(launch: Launch, protected: Path | None = None) -> Iterator[Script]:
    """The script and its scratch folder go with the block, on SIGTERM too."""
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="paceline-rerun-") as scratch:
            yield Script(launch, Path(scratch).resolve(), protected)
    finally:
        signal.signal(signal.SIGTERM, earlier)


@dataclass(frozen=True)
class Command:
    """A `Launch` of real processes."""

    words: Sequence[str]
    timeout: float  # seconds that it may go without progress
    folder: str | None = None  # to start it in

    def __call__(self, given: Instructions, output: Path | None) -> int | None:
        environment = os.environ | given.environment() | {"PYTHONUNBUFFERED": "1"}
        try:
            if output is None:
                return subprocess.run(self.words, env=environment, cwd=self.folder).returncode
            with output.open("wb") as file:
                # With no input and no terminal, a prompt fails at once, where it would wait unseen.
                process = subprocess.Popen(
                    self.words,
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    env=environment,
                    cwd=self.folder,
                    start_new_session=True,
                )
        except OSError as error:
            raise ValueError(
                f"{self.words[0]} is not a program; give the whole command, as in "
                f"-- python train.py ({error.filename}: {error.strerror})"
            ) from None
        try:
            return self._wait(process, given.progress)
        finally:
            _end(process)

    def _wait(self, process: "subprocess.Popen[bytes]", progress: Path) -> int | None:
        text, changed = "", time.monotonic()
        with _progress_line() as show:
            while time.monotonic() < changed + self.timeout:
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(_POLL)
                if progress.exists() and (latest := progress.read_text()) not in ("", text):
                    text, changed = latest, time.monotonic()
                    show(text)
        return None


@contextmanager
def _progress_line() -> Iterator[Callable[[str], None]]:
    """One line that is overwritten on a terminal, and elsewhere a new line now and then."""
    is_terminal, printed = sys.stderr.isatty(), time.monotonic()

    def show(text: str) -> None:
        nonlocal printed
        if is_terminal:
            print(f"\r  {text:<70}\r", end="", file=sys.stderr, flush=True)
        elif text and time.monotonic() > printed + _QUIET:
            printed = time.monotonic()
            print(f"  {text}", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        show("")


def _end(process: "subprocess.Popen[bytes]") -> None:
    """End it, and all the processes that it has started."""
    if hasattr(os, "killpg"):
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_GRACE)
    elif process.poll() is None:  # on Windows
        with suppress(OSError):
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
        process.kill()
        process.wait()
