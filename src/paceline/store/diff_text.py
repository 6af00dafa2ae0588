"""A diff of two runs in words, for the terminal and the dashboard alike."""

import json
import shlex
import textwrap
from typing import Any

from paceline.store.configs import side_by_side
from paceline.store.diff import SECTIONS, Report
from paceline.store.provenance import CONTEXT
from paceline.store.text import printable

TITLES = {name: name for name in ("logged", *SECTIONS)} | {
    "logged": "logged values",
    "weights": "first weights",
}
_MOST_ROWS, _MOST_LINES = 8, 60  # of a section, and of a file's diff
_ORIGINS = {
    "state": "{name}, which the step begins with",
    "batch": "the batch, in {name}",
    "output": "the output of {name}",
    "gradient": "the gradient of {name}",
    "update": "{name}, after the update",
}


def as_text(report: Report) -> str:
    """The headline, a block for each section that differs, and what to do next."""
    shown = [name for name in SECTIONS if name not in CONTEXT] + ["logged", *CONTEXT]
    blocks = [headline(report)]
    blocks += [
        [TITLES[name].capitalize(), *(f"  {line}" for line in _lines(report, name))]
        for name in shown
        if len(report[name]) > (name == "logged")  # the headline has the first
    ]
    blocks += [remarks(report), advice(report)]
    lines = (
        "\n".join(printable(line.expandtabs(4)) for line in block) for block in blocks if block
    )
    return "\n\n".join(lines)


def headline(report: Report) -> list[str]:
    """Whether and where the runs part, and the first thing that differs if that is known."""
    a, b = report["a"], report["b"]
    if b is None:
        verdict = "are as they were" if report["same"] else "have changed"
        return [f"The code and the packages of {a} {verdict}."]
    if report["first_step"] is None:
        if "logged" not in report["compared"]:
            return [f"{a} and {b} have no logged values to compare."]
        but = "" if report["same"] else ", though they were not made alike"
        return [f"{a} and {b} have logged the same values{but}."]
    first = report["logged"][0]
    values = " against ".join(_apart(first["a"], first["b"]))
    lines = [f"{a} and {b} first differ at step {first['step']}: {first['name']} is {values}."]
    if origin := report["origin"]:
        what = _ORIGINS[origin["kind"]].format(name=origin["name"])
        rank = f" on rank {origin['rank']}" if origin["rank"] else ""
        lines.append(f"The first thing that differs in step {origin['step']}{rank} is {what}.")
    return lines


def rows(report: Report, section: str) -> list[tuple[str, str, str]]:
    """A name and its two values, for each entry of any section but the code."""
    if section == "logged":
        return [
            (f"{e['name']} at step {e['step']}", *_apart(e["a"], e["b"])) for e in report[section]
        ]
    return [(e["name"], *side_by_side(_cell(e["a"]), _cell(e["b"]))) for e in report[section]]


def remarks(report: Report) -> list[str]:
    """What is the same, what could not be compared, and the notes."""
    counted = [name for name in SECTIONS if name not in CONTEXT]
    same = [TITLES[name] for name in counted if name in report["compared"] and not report[name]]
    unknown = [TITLES[name] for name in counted if name not in report["compared"]]
    lines = [f"The same: {', '.join(same)}."] if same and report["b"] else []
    if unknown and report["b"]:
        lines.append(f"Not recorded: {', '.join(unknown)}.")
    if report["logged"] and not any(report[name] for name in counted):
        lines.append(
            "Nothing that is recorded explains it. If the value is a time, leave it out with "
            "--ignore; otherwise look at the command, at data that is not recorded, and at "
            "randomness or kernels that do not repeat."
        )
    return [line for text in [*lines, *report["notes"]] for line in textwrap.wrap(text, 100)]


def advice(report: Report) -> list[str]:
    """The commands that lead further."""
    if not report["debug"]:
        return []
    goal = "see what made it differ" if report["origin"] else "name the first thing that differs"
    lines = [f"To {goal}, debug both runs, and then diff them again:"]
    lines += [f"  {shlex.join(command)}" for command in report["debug"]]
    if report["code"]:
        lines.append(
            "Each needs the code that it had, which `paceline export RUN --code DIR` gives."
        )
    return lines


def _lines(report: Report, section: str) -> list[str]:
    if section == "code":
        return [line for entry in report["code"] for line in file_lines(report, entry)]
    if section == "command":
        return [f"{mark} {report['command'][0][side]}" for mark, side in ("-a", "+b")]
    if section == "weights":
        names = [entry["name"] for entry in report["weights"]]
        return [", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)]
    table = rows(report, section)
    width = max(len(name) for name, _, _ in table[:_MOST_ROWS])
    return _cut([f"{name:<{width}}  {a} -> {b}" for name, a, b in table], _MOST_ROWS)


def file_lines(report: Report, entry: dict[str, Any]) -> list[str]:
    """The name and the diff of one source file, or why there is none."""
    name = entry["name"]
    if not (entry["a"] and entry["b"]):
        owner = report["a" if entry["a"] else "b"]
        return [f"{name} is imported only by {owner}" if report["b"] else f"{name} is gone"]
    if entry["diff"] is None:
        return [f"{name} differs, and its text is not in the folder"]
    if not entry["diff"]:
        return [f"{name} differs only in its line ends or in a secret"]
    return [name, *_cut(entry["diff"].split("\n")[2:], _MOST_LINES)]


def _cut(lines: list[str], most: int) -> list[str]:
    return [*lines[:most], f"and {len(lines) - most} more, which --json gives"][: len(lines)]


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}={_cell(part)}" for key, part in value.items())
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value)


def _apart(a: float, b: float) -> tuple[str, str]:
    """Two numbers, with as many digits as it takes to tell them apart."""
    digits = next((n for n in range(4, 17) if f"{a:.{n}g}" != f"{b:.{n}g}"), 16) + 1
    return f"{a:.{digits}g}", f"{b:.{digits}g}"
