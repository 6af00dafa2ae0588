"""What a mirror holds, which checkpoints it keeps, and whether it is ahead of a folder."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import Any, Literal

from paceline.store import checkpoints, journal
from paceline.store.folder import Folder
from paceline.store.journal import Entry
from paceline.store.steering.events import parsed

Parts = list[tuple[str, int]]  # a file, as the SHA-256 and the size of each of its pieces
Files = dict[str, Parts]

JOURNAL, METRICS = "journal.jsonl", "metrics.jsonl"


@dataclass(frozen=True)
class Save:
    """A checkpoint or a snapshot. Its files do not count in comparisons."""

    step: int
    serial: int
    name: str | None
    snapshot: bool
    checksum: int  # of its index
    finite: bool = True  # whether its weights are
    files: Files = field(default_factory=dict, compare=False)
    arrays: Files = field(default_factory=dict, compare=False)

    @property
    def order(self) -> tuple[int, int]:
        return self.step, self.serial


@dataclass(frozen=True)
class Contents:
    """One consistent state of a run."""

    manifest: dict[str, Any] = field(default_factory=dict)
    path: str = ""  # of the folder that it was uploaded from
    saves: list[Save] = field(default_factory=list)  # newest first
    files: Files = field(default_factory=dict)  # all others, by their path in the folder

    @property
    def step(self) -> int | None:
        """Of the newest checkpoint."""
        return self.saves[0].step if self.saves else None

    def digests(self) -> set[str]:
        groups = [self.files, *(files for s in self.saves for files in (s.files, s.arrays))]
        return {digest for files in groups for digest, _ in chain(*files.values())}

    def size(self, name: str) -> int:
        return sum(size for _, size in self.files.get(name, ()))


def decisions(entries: Iterable[Entry]) -> list[Entry]:
    """The entries that change the training, and that training again would not bring back."""
    return [
        each
        for each in entries
        if each["event"] != "rewound" and any(event.lasts for event in parsed([each]))
    ]


def rewinds(entries: Iterable[Entry]) -> list[Entry]:
    return [each for each in entries if each["event"] == "rewind"]


def is_abandoned(save: Save, rewinds: Iterable[Entry]) -> bool:
    return any(
        save.order > (each["to"], each["serials"][0]) and save.serial <= each["serials"][1]
        for each in rewinds
    )


def kept(saves: Iterable[Save], keep: int | None) -> list[Save]:
    """Those that pruning leaves, newest first, by the same rules as in the folder."""
    ordered = sorted(dict.fromkeys(saves), key=lambda s: (-s.step, -s.serial, s.name or ""))
    current = {save.name or save.step: save for save in reversed(ordered)}
    plain = [save for save in ordered if not save.snapshot and current[save.step] is save]
    staying = {save for save in current.values() if save.snapshot}
    staying.update(checkpoints.to_keep(plain, keep))
    staying.update(checkpoints.once_current(ordered, sorted(save.order for save in staying)))
    return [save for save in ordered if save in staying]


def leader(
    folder: Folder, mirror: Contents, records: Folder
) -> Literal["folder", "mirror", "neither"]:
    """Which of two copies of one run has all that the other has. If they are level, the folder.

    `records` holds the mirror's journal, unless the mirror has lost it.
    """
    made = decisions(journal.read(folder.journal))
    mirrored = decisions(journal.read(records.journal)) if records.journal.exists() else made
    incidental = dict.fromkeys(("time", "serial", "serials"))  # if two processes decide the same
    pairs = zip(made, mirrored, strict=False)
    shared = len(list(takewhile(lambda pair: pair[0] | incidental == pair[1] | incidental, pairs)))
    ours, theirs = len(made) > shared, len(mirrored) > shared
    theirs |= any(mirror.size(name) and not _size(folder, name) for name in (JOURNAL, METRICS))
    if rewound := rewinds(made[shared:]):  # which gave up only the saves that it knew of
        theirs |= any(save.serial > rewound[0]["serials"][1] for save in mirror.saves)
    elif not rewinds(mirrored[shared:]):
        here = *_newest_valid(folder), _size(folder, JOURNAL)
        there = *max((save.order for save in mirror.saves), default=(-1, 0)), mirror.size(JOURNAL)
        ours |= here[0] > there[0]
        theirs |= there[0] > here[0] or (there > here and not ours)
    return "folder" if not theirs else "neither" if ours else "mirror"


def _size(folder: Folder, name: str) -> int:
    return path.stat().st_size if (path := folder.path / name).exists() else 0


def _newest_valid(folder: Folder) -> tuple[int, int]:
    for checkpoint in checkpoints.listed(folder):
        try:
            checkpoints.verify(checkpoint.path)
        except (ValueError, FileNotFoundError):  # a live run may have pruned it
            continue
        return checkpoint.order
    return -1, 0


def first_step_difference(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    """How two plans' fingerprints differ from step 0 on, which `reopen=True` cannot accept."""
    old, new = old | old["by_epoch"][0], new | new["by_epoch"][0]
    names = ["seed", "shuffle_version", "data size", "sampler"]
    sizes = old["batch_size"], new["batch_size"]
    if all(type(size) is int for size in sizes) and min(sizes) < (old["data size"] or 2**63):
        names.append("batch_size")
    return next((f"{n} was {old[n]} and is now {new[n]}" for n in names if old[n] != new[n]), None)
