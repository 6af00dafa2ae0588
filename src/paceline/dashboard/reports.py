"""A run's provenance, the differences of two runs, and the reports of `paceline debug`.

All three only read the folders. The commands in them are for the user to copy, and are never run.
"""

import os
import shlex
from itertools import pairwise
from typing import Any

from paceline.dashboard.catalog import Catalog
from paceline.dashboard.run_view import RunView
from paceline.dashboard.texts import Verbatim, config_text
from paceline.store import debug_reports, diff_text, provenance
from paceline.store.diff import SECTIONS, diff
from paceline.store.provenance import CONTEXT
from paceline.store.secrets import masked

_FOLDED = ("sources", "packages", "hardware", "modules", "optimizers", "data")


def provenance_of(run: RunView) -> dict[str, Any] | None:
    """Of the last start, with what has changed from each start to the next."""
    if not (records := masked(run.control.provenance())):
        return None
    last: dict[str, Any] = dict(records[-1])
    facts = [("Folder", last["folder"])]
    if git := last["git"]:
        facts.append(("Git", git["commit"][:12] + ("" if git["clean"] else ", with edits")))
    news = ((b["step"], provenance.news(a, b)) for a, b in pairwise(records))
    facts += [(f"From step {step:,}", text) for step, text in news if text]
    sections = [
        (name.capitalize(), [(key, config_text(value)) for key, value in last[name].items()])
        for name in _FOLDED
        if last[name]
    ]
    return {"command": shlex.join(last["command"]), "facts": facts, "sections": sections}


def diff_of(catalog: Catalog, a: RunView, b: RunView) -> dict[str, Any]:
    """In the words of `paceline diff`."""
    for folder in (a.folder, b.folder):
        catalog.check_holds(folder.config, folder.hyperparameters, *folder.debug.glob("*/*.json"))
    report = diff(a.folder.path, b.folder.path)

    def told(lines: list[str]) -> str:
        return " ".join(lines).replace(f"{catalog.root}{os.sep}", "")

    names = [*(name for name in SECTIONS if name not in (*CONTEXT, "code")), "logged", *CONTEXT]
    return {
        "headline": told(diff_text.headline(report)),
        "sections": [
            (diff_text.TITLES[name].capitalize(), diff_text.rows(report, name))
            for name in names
            if report[name]
        ],
        # The folder has masked the secrets in code, and more carefully than text is masked.
        "code": [
            list(map(Verbatim, diff_text.file_lines(report, each))) for each in report["code"]
        ],
        "remarks": told(diff_text.remarks(report)),
        "advice": diff_text.advice(report),
    }


def debug_of(catalog: Catalog, run: RunView, step: int) -> dict[str, Any] | None:
    """The command that debugs a step, and its report if it has been run."""
    if (report := _report(catalog, run, step)) is None and not run.has_run(step):
        return None
    command = ["paceline", "debug", str(run.folder.path), "--step", str(step)]
    command += [] if run.control.provenance() else ["--", "COMMAND"]
    is_old = report is not None and run.went_back(step, since=report["time"])
    return {"command": shlex.join(command), "report": report, "is_old": is_old}


def debugged(catalog: Catalog, run: RunView) -> list[tuple[int, str]]:
    """Each step that has a report, with its headline."""
    found = ((step, _report(catalog, run, step)) for step in debug_reports.steps(run.folder))
    return [(step, report["headline"]) for step, report in found if report]


def _report(catalog: Catalog, run: RunView, step: int) -> debug_reports.Report | None:
    path = debug_reports.path_of(run.folder, step) / debug_reports.REPORT
    return debug_reports.read(run.folder, step) if catalog.holds(path) else None
