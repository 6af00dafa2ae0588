"""Commands as files: `<id>.command` becomes `<id>.taken`, and then `<id>.answer` appears.

Renaming and deleting are atomic, so either the run takes a command or its sender withdraws it.
"""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.store.files import read_json, replacing, write_json

_LARGEST = 2**28  # bytes in a command, which may carry a sampler's weights
_NO_REASON = "its disk is too full to say why"

# {"step": ...}, with what was "found" for a question; {"refused": ...}; or {"expired": True}
Answer = dict[str, Any]


class SentCommand:
    """One command, from the sender's side."""

    def __init__(
        self, folder: Path, token: str, command: str, arguments: dict[str, Any], timeout: float
    ) -> None:
        self.id = f"{time.time_ns():020d}-{os.urandom(6).hex()}"
        self._path = folder / f"{self.id}.command"
        sent = {"to": token, "command": command, "arguments": arguments, "timeout": timeout}
        if len(text := json.dumps(sent)) > _LARGEST:
            raise ValueError(f"{command} carries over {_LARGEST // 2**20} MiB; call it in the loop")
        folder.mkdir(exist_ok=True)
        with replacing(self._path) as file:
            file.write(text)

    def answer(self) -> Answer:
        """The run's answer, once there is one."""
        path = self._path.with_suffix(".answer")
        if answer := read_json(path):
            path.unlink(missing_ok=True)
            return answer
        for path in self._path.parent.glob(f"{self.id}.*.answer"):
            path.unlink(missing_ok=True)
            word = path.suffixes[0][1:]
            return {"step": int(word)} if word.isdigit() else {word: _NO_REASON}
        return {}

    def withdraw(self) -> bool:
        """Cancel it. False means that the run has it already."""
        try:
            self._path.unlink()
        except FileNotFoundError:
            return not self._path.with_suffix(".taken").exists()
        return True


class CommandDir:
    """The commands for one process, from the run's side. After an OSError, call it again."""

    def __init__(self, path: os.PathLike[str], token: str) -> None:
        self._path, self._token = path, token
        self._unread: list[str] = []
        self._unanswered: dict[str, Answer] = {}
        Path(path).mkdir(exist_ok=True)
        for leftover in [*Path(path).glob("*.taken"), *Path(path).glob("*.answer")]:
            leftover.unlink(missing_ok=True)

    def take(self) -> tuple[str, str, dict[str, Any]] | None:
        """(id, command, arguments) of the oldest that waits. Any other is refused here."""
        self.flush()
        while self._unread or self._claim():
            id = self._unread[0]
            sent = self._read(id)
            self._unread.pop(0)
            if "command" in sent:
                return id, sent["command"], sent["arguments"]
            self.answer(id, **sent)
        return None

    def answer(self, id: str, **answer: Any) -> None:
        """If it cannot be written now, it is tried again."""
        self._unanswered[id] = answer
        with suppress(OSError):
            self.flush()

    def flush(self) -> None:
        """Write the answers that are still owed."""
        for id, answer in list(self._unanswered.items()):  # the saver's thread answers too
            taken = Path(self._path, f"{id}.taken")
            try:
                write_json(taken.with_suffix(".answer"), answer)
            except OSError:  # even a full disk can rename
                with suppress(FileNotFoundError):
                    taken.rename(taken.with_suffix(f".{answer.get('step', *answer)}.answer"))
            self._unanswered.pop(id, None)
            taken.unlink(missing_ok=True)

    def _claim(self) -> bool:
        with suppress(FileNotFoundError):
            for name in sorted(os.listdir(self._path)):
                if name.endswith(".command"):
                    path = Path(self._path, name)
                    with suppress(FileNotFoundError):  # withdrawn just now
                        self._unread.append(path.rename(path.with_suffix(".taken")).stem)
        return bool(self._unread)

    def _read(self, id: str) -> dict[str, Any]:
        """The command, or the answer that refuses it."""
        try:
            with open(Path(self._path, f"{id}.taken"), "rb") as file:
                times = os.fstat(file.fileno())
                sent = json.loads(file.read(min(times.st_size, _LARGEST)))
            if sent["to"] != self._token:
                return {"refused": "it was sent to an earlier process"}
            # From its writing to its renaming, both by the file server's clock: machines' differ.
            if times.st_ctime - times.st_mtime > sent.get("timeout", float("inf")):
                return {"expired": True}
            return {"command": str(sent["command"]), "arguments": dict(sent["arguments"])}
        except (FileNotFoundError, IsADirectoryError, PermissionError):
            return {"refused": "the run cannot read it"}
        except (ValueError, KeyError, TypeError, RecursionError):
            return {"refused": "it is malformed"}
