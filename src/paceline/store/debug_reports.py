"""What `paceline debug` keeps in a run's folder: debug/step-N, for each step that it has examined.

That holds report.json, the batch, images of the samples to blame, and checksums for `diff`.
"""

import math
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any, Literal, TypedDict, cast

from paceline.store.files import read_json, write_json
from paceline.store.folder import Folder

REPORT = "report.json"
BATCH = "batch.pt"
TRACE = "trace.json"

Number = float | str  # JSON has no NaN or infinity, so those are "nan", "inf" and "-inf"
Phase = Literal["batch", "forward", "backward", "update"]
Blame = Literal[
    "samples",  # those that are named
    "batch",  # all of its samples together: replacing any one cures the step
    "many",  # more samples than could be told apart
    "none",  # the step goes wrong with other samples too, or nothing is wrong
    "diverged",  # every batch comes close to failing
    "no others",  # the data has no samples to put in their place
    "unclear",  # the attempts contradict each other
    "grown",  # the step changes the shapes in the state, which cannot be put back
    "unsteady",  # made twice from the same state, the step goes two ways
    "unsure",  # the rerun is not the run
]


class Origin(TypedDict):
    """What made the NaN, the infinity or the error."""

    module: str | None
    op: str | None
    phase: Phase
    file: str | None
    line: int | None
    code: str  # that line
    library: str | None  # "file:line" further in, if a library made it for that line
    value: str  # "NaN", "inf", "-inf" or "error"
    dtype: str | None
    made: bool  # False if the value was there already, and only first read here
    evaluating: bool  # whether that was within `run.evaluate`
    rank: int


class Preview(TypedDict):
    index: int
    images: list[str]  # files beside the report
    text: str


class Differing(TypedDict):
    """The first step at which the rerun logged another value than the run."""

    step: int
    name: str
    expected: Number
    found: Number


class Gradient(TypedDict):
    layer: str
    norm: Number
    before: Number | None


class Report(TypedDict):
    """As docs/debugging.md describes it."""

    step: int | None
    start: int | None
    command: list[str]
    time: float
    problem: Literal["not finite", "error", "spike"] | None
    headline: str
    repeats: bool | None
    differs: list[Differing]
    changed: list[str]
    origin: Origin | None
    blame: Blame
    samples: list[int]
    partners: list[int]
    previews: list[Preview]
    gradients: list[Gradient]
    logged: list[dict[str, Number]]
    next: list[str]
    paragraphs: list[tuple[str, str]]  # labels and texts. An indented line must not be wrapped


def path_of(folder: Folder, step: int) -> Path:
    return folder.debug / f"step-{step}"


def steps(folder: Folder) -> list[int]:
    """Those that have a report, in order."""
    paths = folder.debug.glob(f"step-*/{REPORT}")
    matches = (re.fullmatch(r"step-([0-9]+)", path.parent.name) for path in paths)
    return sorted(int(match[1]) for match in matches if match)


def read(folder: Folder, step: int) -> Report | None:
    return cast(Report, read_json(path_of(folder, step) / REPORT)) or None


def write(folder: Folder, report: Report, files: Path | None, trace: dict[str, Any]) -> None:
    """With a copy of these `files`, in place of any earlier report of the step."""
    assert report["step"] is not None
    target = path_of(folder, report["step"])
    folder.debug.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.debug) as aside:
        draft = Path(aside, "new")
        if files is not None:
            shutil.copytree(files, draft)
        draft.mkdir(exist_ok=True)
        write_json(draft / REPORT, strict(report))
        write_json(draft / TRACE, trace)
        if target.exists():
            target.rename(Path(aside, "old"))
        draft.rename(target)


def strict(value: Any) -> Any:
    """The value as any parser of JSON takes it."""
    if isinstance(value, dict):
        return {key: strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [strict(each) for each in value]
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value
