"""Commands as files: `<id>.command` becomes `<id>.taken`, and then `<id>.answer` appears.

Renaming and deleting are atomic, so either the run takes a command or its sender withdraws it.
"""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.store.files import read_json, write_json

_LARGEST = 2**16  # bytes in a command


class SentCommand:
    """One command, from the sender's side."""

    def __init__(self, folder: Path, token: str, command: str, arguments: dict[str, Any]) -> None:
        self._path = folder / f"{time.time_ns():020d}-{os.urandom(6).hex()}.command"
        folder.mkdir(exist_ok=True)
        write_json(self._path, {"to": token, "command": command, "arguments": arguments})

    def answer(self) -> dict[str, Any]:
        """The run's answer, once there is one: {"step": ...}, {"refused": ...} or the command."""
        path = self._path.with_suffix(".answer")
        if answer := read_json(path):
            path.unlink(missing_ok=True)
        return answer

    def withdraw(self) -> bool:
        """Cancel it. False means that the run has it already."""
        try:
            self._path.unlink()
        except FileNotFoundError:
            return not self._path.with_suffix(".taken").exists()
        return True


class CommandDir:
    """The commands for one process, from the run's side."""

    def __init__(self, path: Path, token: str) -> None:
        self._path, self._token = path, token
        path.mkdir(exist_ok=True)
        for leftover in [*path.glob("*.taken"), *path.glob("*.answer")]:
            leftover.unlink(missing_ok=True)

    def take(self) -> list[tuple[str, str, dict[str, Any]]]:
        """(id, command, arguments) for each that waits, oldest first. Others are refused here."""
        try:
            names = sorted(name for name in os.listdir(self._path) if name.endswith(".command"))
        except FileNotFoundError:
            return []
        taken = []
        for name in names:
            path = self._path / name
            try:
                with open(path.rename(path.with_suffix(".taken")), "rb") as file:
                    sent = json.loads(file.read(_LARGEST))
                if sent["to"] != self._token:
                    self.answer(path.stem, refused="it was sent to an earlier process")
                else:
                    taken.append((path.stem, str(sent["command"]), dict(sent["arguments"])))
            except FileNotFoundError:
                continue  # withdrawn just now
            except (OSError, ValueError, KeyError, TypeError, RecursionError):
                self.answer(path.stem, refused=f"it is malformed, or over {_LARGEST} bytes")
        return taken

    def answer(self, id: str, **answer: Any) -> None:
        """Whatever is wrong with a command's files, training goes on."""
        taken, reply = self._path / f"{id}.taken", self._path / f"{id}.answer"
        try:
            write_json(reply, answer)
            taken.unlink()
        except OSError:
            with suppress(OSError):  # even a full disk can send the command back
                taken.replace(reply)
