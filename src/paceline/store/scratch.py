"""How `paceline verify` and `paceline debug` instruct the script that they start."""

import json
import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

_VARIABLE = "PACELINE_RERUN"

# The script's own run folders, and the scratch folders that this process uses in their place.
MOVED: dict[Path, Path] = {}


@dataclass(frozen=True)
class Instructions:
    """What one start of the script is to do."""

    recorder: str  # the class that carries it out, as "module:Class"
    task: dict[str, Any]  # what that class needs to know
    runs: str  # where its run folders go. Starts that share this resume one another
    records: str  # where each rank writes what it saw
    protected: str | None = None  # a folder that the script must not delete

    def environment(self) -> dict[str, str]:
        """The variable that tells a process where these instructions are, once they are written."""
        path = Path(self.records, "instructions.json")
        path.write_text(json.dumps(asdict(self)))
        return {_VARIABLE: str(path)}

    @staticmethod
    def from_environment() -> "Instructions | None":
        path = os.environ.get(_VARIABLE)
        return Instructions(**json.loads(Path(path).read_bytes())) if path else None

    def record(self, rank: int) -> Path:
        """Lines of JSON, of which the first describes the start."""
        return Path(self.records, f"rank-{rank}.jsonl")

    @property
    def progress(self) -> Path:
        """A few words on what the script is doing just now."""
        return Path(self.records, "progress.txt")


def moved(path: Path) -> Path:
    """The scratch folder that stands in for this run folder, or else the path itself."""
    return MOVED.get(path.resolve(), path) if MOVED else path


def protect_debugged_run() -> None:
    """Many a script clears its output before it starts, which here is the run being debugged."""
    if not ((given := Instructions.from_environment()) and given.protected):
        return
    folder = Path(given.protected)

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "shutil.rmtree" and folder.is_relative_to(Path(arguments[0]).resolve()):
            raise RuntimeError(
                f"the script would delete {folder}, which is being debugged; "
                'to start anew, use Run(..., if_exists="restart") instead'
            )

    sys.addaudithook(refuse)
