"""The words of the report."""

import shlex
from itertools import takewhile

from paceline.rerun.launch import Failed
from paceline.rerun.records import Record, keys_of
from paceline.rerun.verify.causes import Cause
from paceline.rerun.verify.compare import Difference, stretch_ends
from paceline.rerun.words import listed, wrapped
from paceline.store.secrets import masked
from paceline.store.text import printable

_ENDINGS = {
    "running": "goes on",
    "finished": "reaches the end of its plan",
    "stopped": "stops itself",
    "interrupted": "is interrupted",
    "left": "leaves its loop",
}


def say(text: str = "", label: str = "") -> None:
    print(wrapped(masked(text), label), flush=True)


def exact(*, has_folder: bool) -> None:
    say()
    say("Exact: every batch, entry of the state and logged value was the same.")
    if not has_folder:
        say("But this Run has no folder. It was lent one; to resume, it needs its own.")


def never_resumes(cause: Cause) -> None:
    say()
    say("NOT EXACT: the script repeats, but it never resumes.")
    say(cause.text, "  Cause:         ")
    say(cause.remedy, "  Remedy:        ")


def difference(title: str, found: list[Difference], ranks: int, cause: Cause) -> None:
    """The first of the differences between this start and the unbroken run, and its cause."""
    first = found[0]
    alike = [each for each in found if (each.step, each.kind) == (first.step, first.kind)]
    where = f"{'before' if first.kind == 'start' else 'at'} step {first.step}"
    if ranks > 1 and first.kind != "logged":  # those are averaged over the ranks
        differing = sorted({each.rank for each in alike})
        where += f", on rank{'s' * (len(differing) > 1)} {listed(differing)}"
    say()
    say(f"NOT EXACT: the first difference is {where}.")
    say(f"{title}, against the unbroken run", "  Run:           ")
    say(_what(first), "  Differs:       ")
    if others := dict.fromkeys(each.name for each in alike if each.name != first.name):
        say(listed(others), "  Also:          ")
    say(cause.text, "  Likely cause:  ")
    say(cause.remedy, "  Remedy:        ")
    if options := _ignoring(found):
        say("If it is meant to differ, as a time is, verify again with", "  Or:            ")
        print(f"                 {printable(options)}")


def _ignoring(found: list[Difference]) -> str:
    """The options that would excuse these differences, unless a batch or a tensor is among them."""
    if any(not each.name or (each.expected or "").startswith("#") for each in found):
        return ""
    places = (takewhile(lambda key: not key.isdigit(), keys_of(each.name)) for each in found)
    globs = dict.fromkeys(
        ".".join(keys) or each.name for keys, each in zip(places, found, strict=True)
    )
    return " ".join(f"--ignore {shlex.quote(glob)}" for glob in globs)


def _what(first: Difference) -> str:
    if first.kind in ("indices", "batch"):
        return "the batch" + ", which holds other samples" * (first.kind == "indices")
    if first.kind == "ending":
        found, expected = (_ENDINGS.get(s or "", s) for s in (first.found, first.expected))
        return f"after this step the run {found}, where the unbroken one {expected}"
    if first.kind == "variable":
        return f"the variable {first.name}"
    name = f"the logged value {first.name!r}" if first.kind == "logged" else first.name
    if first.found is None or first.expected is None:
        return f"{name}, which only {'this' if first.found else 'the unbroken'} run has"
    if first.found.startswith("#") or first.expected.startswith("#"):
        return name
    return f"{name} is {first.found}, not {first.expected}"


def failure(failed: Failed, resumed_at: int) -> None:
    """A start that gave nothing to compare, with the end of what it printed."""
    when = (
        f"NOT EXACT: when resumed at step {resumed_at}, the" if resumed_at else "NOT CHECKED: the"
    )
    say()
    say(f"{when} script {failed.what}.")
    if failed.advice:
        say(failed.advice)
    print(failed.tail())


def scope(unbroken: Record, resumes: list[int]) -> list[str]:
    """What was checked, and what was not."""
    start, end = unbroken.start, unbroken.end
    place = "".join(f", at {place}" for place in unbroken.values("place")[:1])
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
    if stretch_ends(unbroken):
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
