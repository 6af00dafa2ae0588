"""provenance.json: what each start of a run was made of, and how two starts differ."""

import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from paceline.store.configs import side_by_side
from paceline.store.files import read_json, write_json
from paceline.store.folder import Folder

CONTEXT = ("command", "git")  # sections that can differ between two starts which do the same


class Record(TypedDict):
    """One start. It holds no secret and no source text."""

    step: int  # the first that it made
    time: float
    command: list[str]
    folder: str  # in which the command ran
    git: dict[str, Any] | None  # "commit", and whether the tree was "clean"
    script: str | None  # which of the sources was run
    sources: dict[str, str]  # the checksum of each of the user's files
    paths: dict[str, str]  # and where it lay
    late: NotRequired[list[str]]  # those of them that were imported only within the run
    packages: dict[str, str]
    hardware: dict[str, Any]
    modules: dict[str, str]  # these and the optimizers as the script made them
    optimizers: dict[str, Any]
    weights: dict[str, str]  # checksums, from before step 0
    data: dict[str, str]


class Difference(NamedTuple):
    """One thing that two starts do not share. A side that lacks it has None."""

    section: str
    name: str
    a: Any
    b: Any

    def __str__(self) -> str:
        if self.section == "code":
            return (
                f"{self.name} is {'edited' if self.a and self.b else 'new' if self.b else 'gone'}"
            )
        if self.section in ("data", "weights"):
            return f"{self.name} has other values"
        was, now = side_by_side(*("absent" if each is None else str(each) for each in self[2:]))
        return f"{self.name} was {was} and is now {now}"


def read(folder: Folder) -> list[Record]:
    """Each start that differed from the one before, oldest first."""
    return list(read_json(folder.provenance).get("starts", ()))


def at(records: Sequence[Record], step: int | None) -> Record | None:
    """The start that made this step or, with None, the last."""
    return next((r for r in reversed(records) if step is None or r["step"] <= step), None)


def add(folder: Folder, record: Record) -> None:
    """Note a start, unless it only goes on with the last."""
    records = read(folder)
    last = records[-1] if records and records[-1]["step"] <= record["step"] else None
    if last is None or last["folder"] != record["folder"] or differences(last, record):
        write_json(folder.provenance, {"starts": [*records, record]})


def complete(folder: Folder, record: Record) -> None:
    """Note the last start again, with what it has imported since it began."""
    *earlier, last = read(folder) or [record]
    if differences(last, record):  # it seemed only to go on with an earlier start
        write_json(folder.provenance, {"starts": [*earlier, last, record]})
        return
    whole = last | {
        "sources": last["sources"] | record["sources"],
        "paths": last["paths"] | record["paths"],
        "late": sorted({*last.get("late", ()), *record["sources"].keys() - last["sources"].keys()}),
    }
    if whole["sources"] != last["sources"]:
        write_json(folder.provenance, {"starts": [*earlier, whole]})


def rewound(folder: Folder, step: int) -> None:
    """The live process goes back to this step, perhaps to before its own start."""
    for record in read(folder)[-1:]:
        add(folder, {**record, "step": step})


def copy(source: Folder, target: Folder, step: int) -> None:
    """Give a fork the starts that led to its first step."""
    if records := [record for record in read(source) if record["step"] <= step]:
        write_json(target.provenance, {"starts": records})
        if source.sources.exists():
            shutil.copyfile(source.sources, target.sources)


def differences(a: Record, b: Record) -> list[Difference]:
    """All in which two starts differ. What only one of them has recorded does not count."""
    commands = ({"command": shlex.join(each["command"])} for each in (a, b))
    found = [*compared("command", *commands), *compared("git", a["git"] or {}, b["git"] or {})]
    # Two scripts are compared with each other, whatever they are called.
    code = {b["script"] or n if n == a["script"] else n: v for n, v in a["sources"].items()}
    late = {*a.get("late", ()), *b.get("late", ())}  # the other may not have come so far
    found += [d for d in compared("code", code, b["sources"]) if all(d) or d.name not in late]
    found += [each for each in compared("packages", a["packages"], b["packages"]) if all(each)]
    for section in ("hardware", "modules", "optimizers", "weights", "data"):
        if a[section] and b[section]:
            found += compared(section, a[section], b[section])
    return found


def compared(section: str, a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[Difference]:
    """The names under which two tables differ."""
    names = (name for name in {**a, **b} if a.get(name) != b.get(name))
    return (Difference(section, name, a.get(name), b.get(name)) for name in names)


def phrases(found: Sequence[Difference]) -> list[str]:
    """A few words for each difference that can change the result."""
    texts = [str(each) for each in found if each.section not in (*CONTEXT, "weights")]
    if weights := sum(each.section == "weights" for each in found):
        texts.append(f"the first weights differ in {weights} tensor{'s' * (weights > 1)}")
    return texts


def in_one_line(found: Sequence[Difference], most: int = 5) -> str:
    """It is empty if none of these can change the result."""
    texts = phrases(found)
    return "; ".join([*texts[:most], f"and {len(texts) - most} more"][: len(texts)])


def news(before: Record, after: Record) -> str:
    """What has changed between two starts of one run, in one line."""
    # Which files a process has imported by then depends on more than the code.
    return in_one_line([d for d in differences(before, after) if d.section != "code" or all(d)])


def changes(a: Folder, b: Folder, step: int) -> list[str]:
    """How the starts differ that made this step in two folders."""
    one, other = at(read(a), step), at(read(b), step)
    return phrases(differences(one, other)) if one and other else []
