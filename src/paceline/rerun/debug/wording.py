"""From the evidence to the report of `debug`, and its words."""

import math
import os
import shlex
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from paceline.rerun.debug.evidence import Evidence, Original
from paceline.rerun.records import Line
from paceline.rerun.words import listed, wrapped
from paceline.store.debug_reports import Gradient, Origin, Report
from paceline.store.secrets import masked
from paceline.store.text import printable

_LABEL = 13  # columns
_MOST_LAYERS = 12
_MOST_PREVIEWS = 3
_HUGE_WEIGHT = 1e4
_PHASES = {"forward": "the forward pass", "backward": "the backward pass", "update": "the update"}
_NO_SAMPLES = {
    "many": "The batch is to blame, since other samples cure the step, but no few of its samples.",
    "none": "None is to blame: the step goes wrong with every sample replaced, too.",
    "diverged": "None is to blame: the weights have diverged, and any batch comes near to failing.",
    "no others": "Not known: the data has no other samples to try in their place.",
    "unclear": "Not known: whether other samples cure the step depends on which they are.",
    "unsteady": "Not known: made twice from the same state, the step went wrong only once.",
}


def healthy_report(run: Original) -> Report:
    """For a run in which no step was asked for, and none has gone wrong."""
    headline = "Nothing has gone wrong: no loss is NaN or infinite, and no step has failed."
    advice, step = "Any step can be examined:", "N"
    spikes = list(run.history.spikes())
    if spikes:
        step = str(max(spikes, key=lambda each: each["loss"] - each["highest"])["step"])
        advice = f"The loss has its largest spike at step {step}:"
    report = _blank() | {"headline": headline, "next": [_typed(run, "debug", "--step", step)]}
    return report | {"paragraphs": [("Next", _with_block(advice, report["next"]))]}


def report_of(evidence: Evidence, command: Sequence[str]) -> Report:
    """It names a culprit only if the rerun has been the very run."""
    task, step, finding = evidence.task, evidence.step, evidence.finding
    changes, is_sure = evidence.changes(), evidence.is_sure()
    differs, first = evidence.differing(), task["first"] if evidence.is_asked else step
    last = task["last"] if evidence.is_asked else step
    report = _blank() | {
        "step": step,
        "start": evidence.start,
        "command": list(command),
        "repeats": is_sure and not differs,
        "differs": differs,
        "changed": changes or [],
        "blame": "none" if is_sure else "unsure",
        "logged": [row for at, row in sorted(evidence.rows.items()) if first <= at <= last],
    }
    if is_sure and finding:
        report |= {
            key: finding[key] for key in ("origin", "blame", "samples", "partners", "previews")
        }  # type: ignore[typeddict-item]
        outcome, spike = finding["outcome"], task["spike"]
        if outcome["not_finite"] or outcome["error"]:
            is_error = (
                not outcome["not_finite"] or (finding["origin"] or {}).get("value") == "error"
            )
            report["problem"] = "error" if is_error else "not finite"
        elif spike is not None:
            report["problem"] = "spike"
    rank = report["origin"]["rank"] if report["origin"] else 0
    report |= {"gradients": evidence.gradients(rank), "headline": _headline(report, evidence)}
    advice, report["next"] = _advice(report, evidence)
    paragraphs = {
        "Origin": _origin(report, evidence),
        "Samples": _samples(report, finding) if finding and report["problem"] else "",
        "Repeats": _repeats(report, evidence, is_recorded=changes is not None),
        "Logged": _logged(report["logged"]),
        "Gradients": _gradients(report["gradients"], step, rank if evidence.ranks > 1 else None),
        "Next": _with_block(advice, report["next"]),
    }
    report["paragraphs"] = [(label, text) for label, text in paragraphs.items() if text]
    hidden: Report = masked(report)
    return hidden


def as_text(report: Report) -> str:
    """For a terminal."""
    lines = [wrapped(report["headline"]), ""]
    for label, text in report["paragraphs"]:
        for number, line in enumerate(text.split("\n")):
            margin = f"  {'' if number else label}".ljust(_LABEL)
            lines.append(margin + printable(line) if line[:2] == "  " else wrapped(line, margin))
    return "\n".join(lines)


def _blank() -> Report:
    return Report(
        step=None,
        start=None,
        command=[],
        time=time.time(),
        problem=None,
        headline="",
        repeats=None,
        differs=[],
        changed=[],
        origin=None,
        blame="none",
        samples=[],
        partners=[],
        previews=[],
        gradients=[],
        logged=[],
        next=[],
        paragraphs=[],
    )


def _headline(report: Report, evidence: Evidence) -> str:
    step, task, finding = evidence.step, evidence.task, evidence.finding
    if report["blame"] == "unsure":
        return f"Step {step} does not come out as it did in the run, so no culprit is named."
    if finding is None:
        return f"{evidence.spoilt} is not finite even before step {step}."
    outcome = finding["outcome"]
    if report["problem"] == "error":
        return f"Step {step} fails: {outcome['error'].splitlines()[0]}"
    if report["problem"] == "not finite":
        name = outcome["not_finite"][0]
        if name not in task["names"]:
            though = ", though its loss is finite" * (outcome["loss"] is not None)
            return f"Step {step} makes NaN or infinity in {name}{though}."
        value = evidence.rows.get(step, {}).get(name)
        return f"The {name} is {'not finite' if value is None else _number(value)} at step {step}."
    if (spike := task["spike"]) is not None:
        highest = f"from at most {_number(spike['highest'])} in the steps before"
        return f"The {task['loss']} spikes to {_number(spike['loss'])} at step {step}, {highest}."
    steps = f"steps {task['first']} to {step}" if task["first"] < step else f"step {step}"
    return f"Nothing goes wrong in {steps}."


def _origin(report: Report, evidence: Evidence) -> str:
    if (origin := report["origin"]) is None:
        is_missing = report["problem"] in ("error", "not finite")
        return "Not found: no operation of torch's was seen to cause it." if is_missing else ""
    rank = f", on rank {origin['rank']}" * (evidence.ranks > 1)
    block = []
    if origin["file"] is not None:
        block.append(f"{_short(origin['file'])}:{origin['line']}: {origin['code']}".strip())
    if origin["library"] is not None:
        block.append(f"within {_short(origin['library'])}")
    return _with_block(f"{_event(origin)}{rank}.", block)


def _event(origin: Origin) -> str:
    value, op = origin["value"], origin["op"]
    if origin["phase"] == "batch":
        where = "while the batch is read"
        if not origin["made"]:
            return f"The data holds the {value}"
    else:
        where = f"in {_PHASES[origin['phase']]}" + f" of {origin['module']}" * bool(
            origin["module"]
        )
    if value == "error":
        return f"{op} raises it, {where}" if op else f"It is raised {where}"
    if not origin["made"]:
        source = "It comes from outside the batch and the state, or from code that torch cannot see"
        return f"{source}, and {op} first reads the {value} {where}"
    return f"{op} makes the first {value}{' in float16' * (origin['dtype'] == 'float16')}, {where}"


def _samples(report: Report, finding: Line) -> str:
    blame, size = report["blame"], finding["batch_size"]
    if blame in _NO_SAMPLES:
        return _NO_SAMPLES[blame]
    if blame == "batch":
        return (
            f"No one sample is to blame, but the {size} together: replacing any, such as "
            f"{_named(report['samples'], finding)}, cures the step."
        )
    text = f"Replacing {_named(report['samples'], finding)}, of the batch's {size}, cures the step."
    if report["partners"]:
        text += f" It goes wrong only together with {_named(report['partners'], finding)}."
    block = [
        f"{'' if number else each['index']:<{len(str(each['index']))}}  {line}"
        for each in report["previews"][:_MOST_PREVIEWS]
        for number, line in enumerate(each["text"].splitlines())
    ]
    return _with_block(text, block)


def _named(samples: list[int], finding: Line) -> str:
    noun = "the stream's position" if finding["is_stream"] else "sample"
    return f"{noun}{'s' * (len(samples) > 1)} {listed(samples, 12)}"


def _repeats(report: Report, evidence: Evidence, *, is_recorded: bool) -> str:
    steps = f"steps {evidence.start} to {max([evidence.step, *evidence.rows])}"
    if report["repeats"]:
        if not any(row["step"] in evidence.rows for row in evidence.run.rows):
            return f"As far as is known: the run has logged nothing in {steps} to compare."
        return f"Yes: {steps} log the same values as in the run, bit for bit."
    differs = report["differs"]
    if report["blame"] != "unsure":
        names = listed(each["name"] for each in differs)
        return (
            f"Closely enough: in {steps} the loss is the run's, though not the bits of {names}. "
            "A value that is meant to differ, as a time is, can be left out with --ignore."
        )
    telling = [each for each in differs if each["name"] in evidence.run.history.telling]
    text = f"No: {evidence.other_course()}."
    if telling:
        name, step, expected, found = (telling[0][k] for k in ("name", "step", "expected", "found"))  # type: ignore[literal-required]
        text = f"No: at step {step}, {name} is {found}, where the run logged {expected}."
    if report["changed"]:
        return _with_block(f"{text} Since the run made that step:", report["changed"][:8])
    if not is_recorded:
        return f"{text} The run has no record of its code and packages to say what has changed."
    return (
        f"{text} The code, packages, data and settings are as they were. So either the script does "
        "not resume exactly, or the hardware or a kernel that is not deterministic is to blame."
    )


def _logged(rows: list[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row if name != "epoch"))
    if len(rows) == 1:
        return ", ".join(f"{name} {_number(rows[0][name])}" for name in names if name != "step")
    cells = [[_number(row[name]) if name in row else "" for name in names] for row in rows]
    return "\n".join(_table([names, *cells])) if rows else ""


def _gradients(layers: list[Gradient], step: int, rank: int | None) -> str:
    if not layers:
        return ""
    shown = sorted(layers, key=_growth, reverse=True)[:_MOST_LAYERS]
    rows = [["layer", f"step {step - 1}", f"step {step}"]]
    rows += [
        [each["layer"], _number(each["before"]), _number(each["norm"])]
        for each in layers
        if each in shown
    ]
    if all(each["before"] is None for each in layers):
        rows = [[layer, norm] for layer, _, norm in rows]
    which = f"the {len(shown)} layers of {len(layers)} that stand out most"
    which = which if len(shown) < len(layers) else "each layer"
    return "\n".join(
        [f"The norm in {which}{f', on rank {rank}' * (rank is not None)}:", *_table(rows)]
    )


def _growth(layer: Gradient) -> float:
    norm = float(layer["norm"])
    return norm / (float(layer["before"] or 1)) if math.isfinite(norm) else math.inf


def _advice(report: Report, evidence: Evidence) -> tuple[str, list[str]]:
    """What to do, and the commands for it."""
    run, step, finding = evidence.run, evidence.step, evidence.finding
    blame, command = report["blame"], shlex.join(report["command"])
    start = [] if run.status.status in ("running", "paused") else [command]
    # A step that failed was never saved.
    rewind = [_typed(run, "rewind", "--step", step)] * (run.failed_at != step)
    pdb = [f"{_typed(run, 'debug', '--step', step, '--pdb')} -- {command}"]
    if blame in ("unsure", "unsteady"):
        if report["changed"]:
            return "Undo those changes, or seed what they come from. For the details:", [
                _typed(run, "diff")
            ]
        text = "Check that the script resumes exactly. If it does, go back and train on:"
        return text, [f"paceline verify -- {command}", *rewind, *start]
    if finding is None:
        if step == 0:
            return "The script makes it so: look at how the model is made or loaded.", []
        return "Find the step that made it so:", [f"{_typed(run, 'debug')} -- {command}"]
    if blame in ("samples", "batch", "many") and finding["is_stream"]:
        return "A stream cannot skip, so filter such samples out of it, and then:", [
            *rewind,
            *start,
        ]
    if blame in ("samples", "batch", "many"):
        which = ["--steps", str(step)]
        if blame == "samples":
            which = ["--samples", ",".join(map(str, report["samples"]))]
        text = "Leave that out, and train on from before it:"
        if finding["others_fail"]:
            text = (
                "Other batches fail too, so better mend the data or the code. To get past this one:"
            )
        return text, [_typed(run, "skip", *which), *rewind, *start]
    since, weight = run.history.diverged_at(step), finding["largest_weight"]
    if report["problem"] and (since is not None or weight > _HUGE_WEIGHT or blame == "diverged"):
        sign = f"The largest weight is {_number(weight)}"
        if since is not None:
            sign = f"The loss has been over ten times its first value since step {since}"
        back = _typed(run, "rewind", "--step", max((step if since is None else since) - 1, 0))
        text = f"{sign}. The learning rate is probably too high. Go back, and lower it:"
        return text, [back, _typed(run, "set", "lr_scale=0.1"), *start]
    return "To stop in the loop at this step, with its batch and weights:", pdb


def _typed(run: Original, command: str, *words: object) -> str:
    return shlex.join(["paceline", command, str(run.path), *map(str, words)])


def _with_block(text: str, lines: Iterable[str]) -> str:
    return "\n".join([text, *(f"  {line}" for line in lines)])


def _table(rows: list[list[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)])


def _number(value: Any) -> str:
    if isinstance(value, float):
        return "NaN" if math.isnan(value) else f"{value:.4g}"
    return "" if value is None else str(value)


def _short(file: str) -> str:
    """From the working directory, or from the folder of installed packages."""
    return file.rpartition(f"-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)
