"""Starting the user's command once, and seeing that it ends."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from paceline.store.scratch import Instructions

_GRACE = 5  # seconds in which a launcher such as torchrun can end its ranks


def launch(command: Sequence[str], timeout: float, given: Instructions, output: Path) -> int | None:
    """The command's exit status, or None if it went `timeout` seconds without recording a step."""
    environment = os.environ | given.environment() | {"PYTHONUNBUFFERED": "1"}
    if shutil.which(command[0]) is None:
        raise ValueError(
            f"{command[0]} is not a program; give the whole command, as in "
            "paceline verify -- python train.py"
        )
    with output.open("wb") as file:
        # With no input and no terminal, a prompt fails at once, where it would wait unseen.
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env=environment,
            start_new_session=True,
        )
    try:
        size, deadline = 0, time.monotonic() + timeout
        while time.monotonic() < deadline:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(min(timeout, 1))
            if size != (size := sum(f.stat().st_size for f in Path(given.records).iterdir())):
                deadline = time.monotonic() + timeout
        return None
    finally:
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_GRACE)
