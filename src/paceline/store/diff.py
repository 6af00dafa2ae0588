"""How two runs differ, from their folders alone, as plain data."""

import difflib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from paceline.store import configs, debug_reports, environment, journal, provenance, sources
from paceline.store.files import read_json
from paceline.store.folder import Folder
from paceline.store.metrics import columns
from paceline.store.provenance import CONTEXT, Difference, compared
from paceline.store.secrets import masked
from paceline.store.steering import events
from paceline.store.steering.events import Event, Forked, Rewind, Started, ValueChange

Report = dict[str, Any]

SECTIONS = (
    *(*CONTEXT, "code", "packages", "hardware", "modules", "optimizers"),
    *("config", "plan", "journal", "data", "weights"),
)
_PHASES = ("state", "batch", "output", "gradient", "update")


def diff(a: Path, b: Path | None, ignore: Sequence[str] = ()) -> Report:
    """What `paceline diff --json` prints.

    Args:
        a: A run's folder.
        b: Another's, or None for the code and the packages as they are now.
        ignore: Globs of logged names that may differ, such as "*_time".
    """
    one, other = Folder.at(a), None if b is None else Folder.at(b)
    report: Report = {"a": str(a), "b": b and str(b), "same": True, "first_step": None}
    report |= {name: [] for name in ("logged", *SECTIONS, "compared", "notes", "debug")}
    report["origin"] = None
    one.read_manifest()
    if other is None:
        _compare_with_now(report, one)
    else:
        other.read_manifest()
        _compare_logs(report, one, other, ignore)
        _compare_starts(report, one, other)
        _compare_settings(report, one, other)
        _compare_traces(report, one, other)
    differing = (name for name in ("logged", *SECTIONS) if report[name] and name not in CONTEXT)
    return report | {"same": not any(differing)}


def _put(report: Report, found: Iterable[Difference]) -> None:
    for section, name, a, b in found:
        report[section].append({"name": name, "a": a, "b": b})


def _compare_logs(report: Report, one: Folder, other: Folder, ignore: Sequence[str]) -> None:
    """The first difference of each name, over the steps at which both have logged it."""
    logs = [
        {n: c for n, c in columns.read(each).items() if not any(fnmatchcase(n, g) for g in ignore)}
        for each in (one, other)
    ]
    for name in (name for name in logs[0] if name in logs[1]):
        (own_steps, own), (other_steps, theirs) = (log[name] for log in logs)
        steps, here, there = np.intersect1d(own_steps, other_steps, return_indices=True)
        a, b = own[here], theirs[there]
        if len(steps) and "logged" not in report["compared"]:
            report["compared"].append("logged")
        for at in np.flatnonzero((a != b) & ~(np.isnan(a) & np.isnan(b)))[:1]:
            first = {"name": name, "step": int(steps[at]), "a": float(a[at]), "b": float(b[at])}
            report["logged"].append(first)
    report["logged"].sort(key=lambda first: first["step"])
    report["first_step"] = next((first["step"] for first in report["logged"]), None)
    ends = [max((int(steps[-1]) for steps, _ in log.values()), default=-1) for log in logs]
    for side, log, rest, end in zip("ab", logs, logs[::-1], ends, strict=True):
        if only := [name for name in log if name not in rest]:
            report["notes"].append(f"Only {report[side]} has logged {', '.join(only)}.")
        if 0 <= end < max(ends):
            report["notes"].append(f"{report[side]} has logged only up to step {end}.")


def _compare_starts(report: Report, one: Folder, other: Folder) -> None:
    """Those that made the first step that differs or, if none does, the last of each."""
    starts, step = [], report["first_step"]
    for side, folder in zip("ab", (one, other), strict=True):
        records = provenance.read(folder)
        starts.append(provenance.at(records, step))
        if starts[-1] is None:
            report["notes"].append(f"{report[side]} has no record of its code and machine.")
        for before, after in pairwise(records):
            if after["step"] and (news := provenance.news(before, after)):
                report["notes"].append(f"From step {after['step']} of {report[side]}, {news}.")
    a, b = starts
    if a is None or b is None:
        return
    recorded = ("packages", "hardware", "modules", "optimizers", "data", "weights")
    report["compared"] += [name for name in recorded if a[name] and b[name]]  # type: ignore[literal-required]
    found = provenance.differences(a, b)
    _put(report, (each for each in found if each.section != "code"))
    _put_code(report, found, sources.read(one) | sources.read(other), a["sources"] | b["sources"])


def _compare_with_now(report: Report, folder: Folder) -> None:
    if not (records := provenance.read(folder)):
        raise ValueError(f"{report['a']} has no record of its code, which a run makes as it starts")
    then, texts, now = records[-1], sources.read(folder), {}
    for name, path in then["paths"].items():
        # Only source files are read, whatever a folder from elsewhere may list.
        if path.endswith(".py") and os.path.isfile(path):
            now[name] = sources.checksum(content := Path(path).read_bytes())
            texts[now[name]] = sources.as_text(content)
    _put_code(report, compared("code", then["sources"], now), texts, then["sources"])
    installed = environment.installed()
    _put(
        report,
        compared("packages", then["packages"], {n: installed.get(n) for n in then["packages"]}),
    )
    project = os.path.dirname(then["paths"][then["script"]]) if then["script"] else then["folder"]
    _put(report, compared("git", then["git"] or {}, environment.git(project) or {}))
    report["compared"].append("packages")


def _put_code(
    report: Report, found: Iterable[Difference], texts: dict[str, str], files: dict[str, str]
) -> None:
    """A unified diff of each file that is edited, new or gone."""
    report["compared"] += ["code"] * bool(files)
    for _, name, a, b in (each for each in found if each.section == "code"):
        entry = {"name": name, "a": a, "b": b, "diff": None}  # None if a text was not kept
        if all(checksum in texts for checksum in (a, b) if checksum):
            old, new = (texts.get(checksum, "").splitlines() for checksum in (a, b))
            lines = difflib.unified_diff(old, new, f"a/{name}", f"b/{name}", n=2, lineterm="")
            entry["diff"] = sources.as_bytes("\n".join(lines)).decode(errors="replace")
        report["code"].append(entry)


def _compare_settings(report: Report, one: Folder, other: Folder) -> None:
    both = one, other
    if all(given := [configs.read(each) for each in both]):
        report["compared"].append("config")
        names = [each.path.name for each in both]  # a key that only says where the run goes
        found = compared("config", *configs.differing(given))
        _put(report, (d for d in found if [Path(str(v)).name for v in (d.a, d.b)] != names))
    report["compared"] += ["plan", "journal"]
    _put(report, compared("plan", *map(_plan, both)))
    histories = [events.parsed(journal.read(each.journal)) for each in both]
    # A fork has no record of what its parent's loop did.
    since = max((e.step for e in chain(*histories) if isinstance(e, Forked)), default=-1)
    _put(report, compared("journal", *(_decisions(each, since) for each in histories)))


def _plan(folder: Folder) -> dict[str, Any]:
    """What decides the samples of each step. A setting that changes with the epoch lists them."""
    plan = masked(folder.read_manifest()["plan"])
    rows = plan.pop("by_epoch")
    for name in (name for name in rows[0] if name != "epochs"):
        spans = [
            f"{row[name]} for {row['epochs']} epoch{'s' * (row['epochs'] != 1)}" for row in rows
        ]
        is_steady = all(row[name] == rows[0][name] for row in rows)
        plan[name] = rows[0][name] if is_steady else ", then ".join(spans)
    plan["sources"] = dict(plan.get("sources", ())) or None
    return configs.flat(plan)


def _decisions(history: list[Event], since: int) -> dict[str, Any]:
    """As in {"set at step 40": {"optimizer.lr": 0.01}}. The loop's own count after `since`."""
    changes: list[ValueChange] = []
    for event in history:
        if isinstance(event, ValueChange):
            changes += [event] * (event.lasts or event.step > since)
        elif isinstance(event, Started | Rewind):  # the loop makes its later changes anew
            back_to = (event.to or 0) if isinstance(event, Rewind) else event.step
            changes = [each for each in changes if each.lasts or each.step <= back_to]
    found: dict[str, Any] = defaultdict(dict)
    for change in changes:
        found[f"{change.event} at step {change.step}"] |= change.values
    for skip in events.fold(history).skips:
        own = found[f"skip from step {skip['step']}"]
        for key in ("steps", "samples", "draw"):
            if (value := skip.get(key)) and value != own.get(key):
                own[key] = [own[key], value] if key in own else value
    return masked(found)


def _compare_traces(report: Report, one: Folder, other: Folder) -> None:
    """Name the first value that differs in the earliest step that both have had debugged."""
    if (first := report["first_step"]) is None:
        return
    both = {*debug_reports.steps(one)} & {*debug_reports.steps(other)}
    debugged = sorted(step for step in both if step <= first)
    wanted = first
    for step in debugged:
        a, b = (
            read_json(debug_reports.path_of(f, step) / debug_reports.TRACE) for f in (one, other)
        )
        if unsure := [
            report[side] for side, t in zip("ab", (a, b), strict=True) if not t.get("repeats")
        ]:
            report["notes"].append(
                f"Step {step} of {unsure[0]} did not repeat when it was debugged, so nothing in it "
                "can be named. Debug it with the code and the machine that it had."
            )
            break
        if origin := _first_difference(a["values"], b["values"]):
            report["origin"] = {"step": step, **origin}
            # A state that differs before the step has been made so by an earlier one.
            wanted = step - 1 if origin["kind"] == "state" and step - 1 not in debugged else -1
            break
    else:
        if first in debugged:
            report["notes"].append(
                f"In step {first} the batch, the outputs and the state are the same, so only the "
                "way in which a value is logged differs."
            )
            wanted = -1
    if wanted >= 0:
        report["debug"] = [["paceline", "debug", report[s], "--step", str(wanted)] for s in "ab"]


def _first_difference(a: list[Any], b: list[Any]) -> dict[str, Any] | None:
    """Of the values that both have, in the order in which they were made."""
    own, theirs = _numbered(a), _numbered(b)
    # One rank's batch comes before another's gradient, which it changes.
    for key in sorted(own, key=lambda key: _PHASES.index(key[0])):
        if key in theirs and theirs[key]["checksum"] != own[key]["checksum"]:
            return dict(zip(("kind", "name", "rank"), key, strict=False))
    return None


def _numbered(values: list[Any]) -> dict[tuple[Any, ...], Any]:
    """A module that is called several times has a value for each call."""
    seen, numbered = Counter[tuple[Any, ...]](), {}
    for value in values:
        seen[key := (value["kind"], value["name"], value["rank"])] += 1
        numbered[*key, seen[key]] = value
    return numbered
