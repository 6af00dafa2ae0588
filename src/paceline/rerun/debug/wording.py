"""From the evidence to the report of `debug`, and its words."""

import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from paceline.rerun.debug import advice
from paceline.rerun.debug.evidence import Evidence, Original
from paceline.rerun.debug.task import LEFT
from paceline.rerun.records import Line
from paceline.rerun.words import listed, number, wrapped
from paceline.store.debug_reports import Gradient, Origin, Report, path_of
from paceline.store.secrets import masked
from paceline.store.text import printable

_LABEL = 13  # columns
_MOST_LAYERS = 12
_MOST_PREVIEWS = 3
_PHASES = {"forward": "the forward pass", "backward": "the backward pass", "update": "the update"}
_NO_SAMPLES = {
    "many": "The batch is to blame, since other samples cure the step, but no few of its samples.",
    "none": "None is to blame: the step goes wrong with every sample replaced, too.",
    "diverged": "None is to blame: the weights have diverged, and any batch comes near to failing.",
    "no others": "Not known: the data has no other samples to try in their place.",
    "unclear": "Not known: whether other samples cure the step depends on which they are.",
    "grown": "Not known: this step makes the state grow, so it cannot be made twice.",
    "unsteady": (
        "Not known: made again from the same state, the step comes out otherwise. It may read "
        "something that is not in the state, such as a counter or a running mean."
    ),
}


def healthy_report(run: Original) -> Report:
    """For a run in which no step was asked for, and none has gone wrong."""
    headline = "Nothing has gone wrong: no loss is NaN or infinite, and no step has failed."
    if run.status.status == "dead":
        headline = f"No loss is NaN or infinite, but the run died after step {run.reached - 1}."
    elif run.left_at is not None:
        headline = f"No logged loss is NaN or infinite, but {LEFT} in step {run.left_at}."
    text, commands = advice.for_healthy(run)
    paragraphs = [("Next", _with_block(text, commands))]
    return _blank() | {"headline": headline, "next": commands, "paragraphs": paragraphs}


def report_of(evidence: Evidence, command: Sequence[str]) -> Report:
    """It names a culprit only if the rerun has been the very run."""
    task, step, finding = evidence.task, evidence.step, evidence.finding
    changes, is_sure = evidence.changes(), evidence.is_sure()
    differs, first = evidence.differing(), task["first"] if evidence.is_asked else step
    last = task["last"] if evidence.is_asked else step
    report = _blank() | {
        "step": step,
        "start": evidence.start,
        "command": masked(list(command)),
        "repeats": is_sure and not differs,
        "differs": differs,
        "changed": changes or [],
        "blame": "none" if is_sure else "unsure",
        "logged": [row for at, row in sorted(evidence.rows.items()) if first <= at <= last],
    }
    if is_sure and finding:
        report |= finding["report"]
        if (error := finding["outcome"]["error"]) and error != LEFT:
            report["problem"] = "error"
        elif finding["outcome"]["not_finite"] or report["origin"]:
            report["problem"] = "not finite"
        elif task["spike"] is not None:
            report["problem"] = "spike"
    rank = report["origin"]["rank"] if report["origin"] else 0
    report |= {"gradients": evidence.gradients(rank), "headline": _headline(report, evidence)}
    text, report["next"] = advice.after(report, evidence)
    paragraphs = {
        "Origin": _origin(report, evidence),
        "Samples": _samples(report, evidence),
        "Repeats": _repeats(report, evidence, is_recorded=changes is not None),
        "Logged": _logged(report["logged"]),
        "Gradients": _gradients(report["gradients"], step, rank if evidence.ranks > 1 else None),
        "Next": _with_block(text, report["next"]),
    }
    report["paragraphs"] = [(label, text) for label, text in paragraphs.items() if text]
    hidden: Report = masked(report)
    return hidden


def as_text(report: Report) -> str:
    """For a terminal."""
    lines = [wrapped(report["headline"]), ""]
    for label, text in report["paragraphs"]:
        for count, line in enumerate(text.split("\n")):
            margin = f"  {'' if count else label}".ljust(_LABEL)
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
        name = next((n for n in task["names"] if n in outcome["not_finite"]), None)
        if not outcome["not_finite"]:
            return f"Step {step} meets NaN or infinity, and {LEFT} there."
        if name is None:
            though = ", though its loss is finite" * (outcome["loss"] is not None)
            return f"Step {step} puts NaN or infinity into {outcome['not_finite'][0]}{though}."
        shown = number(evidence.rows.get(step, {}).get(name)) or "not finite"
        return f"{'The loss' if name == 'loss' else name} is {shown} at step {step}."
    if (spike := task["spike"]) is not None:
        highest = f"from at most {number(spike['highest'])} in the steps before"
        return f"The {task['loss']} spikes to {number(spike['loss'])} at step {step}, {highest}."
    if not evidence.is_asked:
        name = evidence.logged_not_finite()[0]
        return (
            f"{name} is {number(evidence.rows[step][name])} at step {step}, but the step is sound: "
            "the value was logged after it, or a GradScaler has skipped the update."
        )
    return f"Nothing goes wrong in {_span(task['first'], step)}."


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
    value, op, module = origin["value"], origin["op"], origin["module"]
    if origin["phase"] == "batch":
        where = "while the batch is read"
        if not origin["made"]:
            return f"The {value} comes from the data"
    else:
        where = f"in {_PHASES[origin['phase']]}{f' of {module}' if module else ''}"
    where += ", during validation" * origin["evaluating"]
    if value == "error":
        return f"{op} raises it, {where}" if op else f"It is raised {where}"
    if not origin["made"]:
        source = "a tensor that is neither in the batch nor made by torch in this step"
        source = "the validation data, probably" if origin["evaluating"] else source
        return f"The {value} comes from {source}. {op} first reads it, {where}"
    return f"{op} makes the first {value}{' in float16' * (origin['dtype'] == 'float16')}, {where}"


def _samples(report: Report, evidence: Evidence) -> str:
    if (finding := evidence.finding) is None or not report["problem"]:
        return ""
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
        f"{'' if count else each['index']:<{len(str(each['index']))}}  {line}"
        for each in report["previews"][:_MOST_PREVIEWS]
        for count, line in enumerate(each["text"].splitlines())
    ]
    if any(each["images"] for each in report["previews"]):
        block.append(
            f"See the images in {_short(str(path_of(evidence.run.folder, evidence.step)))}"
        )
    return _with_block(text, block)


def _named(samples: list[int], finding: Line) -> str:
    noun = "the stream's position" if finding["is_stream"] else "sample"
    return f"{noun}{'s' * (len(samples) > 1)} {listed(samples, 12)}"


def _repeats(report: Report, evidence: Evidence, *, is_recorded: bool) -> str:
    steps = _span(evidence.start, max([evidence.step, *evidence.rows]))
    if report["repeats"]:
        if any(row["step"] in evidence.rows for row in evidence.run.rows):
            return f"Yes: the rerun of {steps} logs the same values as the run, bit for bit."
        if evidence.run.failed_at == evidence.step:
            return "Yes: the run failed in the same way."
        return f"As far as is known: the run has logged nothing in {steps} to compare."
    differs = report["differs"]
    if report["blame"] != "unsure":
        names = listed(each["name"] for each in differs)
        return (
            f"Closely enough: in {steps} the loss is the run's, though not the bits of {names}. "
            "A value that is meant to differ, such as a time, can be left out with --ignore."
        )
    text = f"No: {evidence.other_course()}."
    if telling := evidence.disagreements(evidence.task["last"]):
        text = "No: at step {step}, {name} is {found}, where the run logged {expected}."
        text = text.format_map(telling[0])
        if telling[0]["name"] != evidence.task["loss"]:
            text += " If that is a time or a running total, leave it out with --ignore."
    if report["changed"]:
        return _with_block(f"{text} Since the run made that step:", report["changed"][:8])
    if not is_recorded:
        return f"{text} The run has no record of its code and packages to say what has changed."
    return (
        f"{text} Nothing that the run has recorded has changed. So the script reads files that "
        "have, or it does not resume exactly, or the hardware or a kernel that is not "
        "deterministic is to blame."
    )


def _logged(rows: list[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row if name != "epoch"))
    if len(rows) == 1:
        return ", ".join(f"{name} {number(rows[0][name])}" for name in names if name != "step")
    cells = [[number(row[name]) if name in row else "" for name in names] for row in rows]
    return "\n".join(_table([names, *cells])) if rows else ""


def _gradients(layers: list[Gradient], step: int, rank: int | None) -> str:
    if not layers:
        return ""
    shown = sorted(layers, key=_growth, reverse=True)[:_MOST_LAYERS]
    rows = [["layer", f"step {step - 1}", f"step {step}"]]
    rows += [
        [each["layer"], number(each["before"]), number(each["norm"])]
        for each in layers
        if each in shown
    ]
    if all(each["before"] is None for each in layers):
        rows = [[layer, norm] for layer, _, norm in rows]
    which = f"the {len(shown)} layers of {len(layers)} that stand out most"
    which = which if len(shown) < len(layers) else "each layer"
    where = "" if rank is None else f", on rank {rank}"
    return "\n".join([f"The norm in {which}{where}:", *_table(rows)])


def _growth(layer: Gradient) -> float:
    norm = float(layer["norm"])
    return norm / (float(layer["before"] or 1)) if math.isfinite(norm) else math.inf


def _span(first: int, last: int) -> str:
    return f"steps {first} to {last}" if first < last else f"step {last}"


def _with_block(text: str, lines: Iterable[str]) -> str:
    return "\n".join([text, *(f"  {line}" for line in lines)])


def _table(rows: list[list[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)])


def _short(file: str) -> str:
    """From the working directory, or from the folder of installed packages."""
    return file.rpartition(f"-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)
