"""The words of the report."""

import textwrap
from collections.abc import Iterable

from paceline.cli.verify.causes import Cause
from paceline.cli.verify.compare import Difference
from paceline.cli.verify.records import Record
from paceline.store.text import printable

_MOST_NAMES = 4
_MOST_LINES = 60
_ENDINGS = {
    "running": "goes on",
    "finished": "reaches the end of its plan",
    "stopped": "stops itself",
    "interrupted": "is interrupted",
    "left": "leaves its loop",
}


def say(text: str = "", label: str = "") -> None:
    """Print a paragraph. The user's names and values in it stay text."""
    print(
        textwrap.fill(
            printable(text),
            100,
            initial_indent=label,
            subsequent_indent=" " * len(label),
            break_long_words=False,
            break_on_hyphens=False,
        ),
        flush=True,
    )


def listed(names: Iterable[object], most: int = _MOST_NAMES) -> str:
    words = [str(name) for name in names]
    if len(words) > most:
        words[most:] = [f"{len(words) - most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def difference(trial: str, found: list[Difference], ranks: int, cause: Cause) -> None:
    """The first of the differences between this trial and the unbroken run, and its cause."""
    first = found[0]
    alike = [each for each in found if (each.step, each.kind) == (first.step, first.kind)]
    where = f"{'before' if first.kind == 'start' else 'at'} step {first.step}"
    if ranks > 1 and first.kind != "logged":  # those are averaged over the ranks
        differing = sorted({each.rank for each in alike})
        where += f", on rank{'s' * (len(differing) > 1)} {listed(differing)}"
    say()
    say(f"NOT EXACT: the first difference is {where}.")
    say(f"{trial}, against the unbroken run", "  Run:           ")
    say(_what(first), "  Differs:       ")
    if others := dict.fromkeys(each.name for each in alike if each.name != first.name):
        say(listed(others), "  Also:          ")
    say(cause.text, "  Likely cause:  ")
    say(cause.remedy, "  Remedy:        ")


def _what(first: Difference) -> str:
    if first.kind in ("indices", "batch"):
        return "the batch" + ", which holds other samples" * (first.kind == "indices")
    if first.kind == "ending":
        found, expected = (_ENDINGS.get(s or "", s) for s in (first.found, first.expected))
        return f"after this step the run {found}, where the unbroken one {expected}"
    name = f"the logged value {first.name!r}" if first.kind == "logged" else first.name
    if first.found is None or first.expected is None:
        return f"{name}, which only {'this' if first.found else 'the unbroken'} run has"
    if first.found.startswith("#") or first.expected.startswith("#"):
        return name
    return f"{name} is {first.found}, not {first.expected}"


def failure(headline: str, advice: str, output: str) -> None:
    """A start that gave nothing to compare, with the end of what it printed."""
    say()
    say(headline)
    if advice:
        say(advice)
    lines = output.rstrip().splitlines()
    cut = f"The last {_MOST_LINES} lines of its" if len(lines) > _MOST_LINES else "Its"
    say(f"{cut} output:" if lines else "It printed nothing.")
    for line in lines[-_MOST_LINES:]:
        print(f"  | {printable(line.expandtabs())}")


def scope(unbroken: Record, resumes: list[int]) -> list[str]:
    """What was checked, and what was not."""
    start, end = unbroken.start, unbroken.end
    place = f", at {start['place']}" if start["place"] else ""
    ranks = f", on {start['ranks']} ranks" if start["ranks"] > 1 else ""
    ending = "" if end["status"] == "running" else f", after which it {_ENDINGS[end['status']]}"
    notes = [
        f"Checked: steps 0 to {end['next_step'] - 1} of the first Run that trains"
        f"{place}{ranks}{ending}. The script was ended there, so no other Run was checked."
    ]
    if not resumes:
        notes.append("The run has only one step, so no resume could be checked.")
    elif end["status"] == "running" and (start["first_epoch"] or 0) >= end["next_step"]:
        notes.append(
            f"No epoch's end was in reach. The first is after {start['first_epoch']} steps; to "
            "check it, pass a larger --steps."
        )
    if start["path"] is None:
        notes.append("This Run has no folder. It was lent one; to resume, it needs its own.")
    if unbroken.stretch_ends:
        notes.append(
            "Stretches of run.take count from where a resume starts, so values logged between "
            "them were compared only at the steps where both runs have them."
        )
    if end["timers"]:
        notes.append(
            f"Intervals in time ({listed(end['timers'])}) were made to fire at the same steps in "
            "every run. They will not in real runs, so do not let them change the training."
        )
    return notes
