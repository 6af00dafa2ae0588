"""The scratch files through which `paceline verify` and the script that it starts talk."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

_VARIABLE = "PACELINE_VERIFY"

# The script's own run folders, and the scratch folders that this process uses in their place.
MOVED: dict[Path, Path] = {}


@dataclass(frozen=True)
class Instructions:
    """What one start of the script is to do."""

    runs: str  # where its run folders go. Starts that share this resume one another
    records: str  # where each rank writes what it saw
    stop: int  # it saves and exits when so many steps are finished
    other_workers: bool = False
    resumes: tuple[int, ...] = ()  # the steps at which other starts resume
    reread: bool = False  # whether to read a batch twice at the end

    def environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @staticmethod
    def from_environment() -> "Instructions | None":
        text = os.environ.get(_VARIABLE)
        return Instructions(**json.loads(text)) if text else None

    def record(self, rank: int) -> Path:
        """A line of JSON for the start, one for each step, and one for the end."""
        return Path(self.records, f"rank-{rank}.jsonl")


def moved(path: Path) -> Path:
    """The scratch folder that stands in for this run folder, or else the path itself."""
    return MOVED.get(path.resolve(), path) if MOVED else path
