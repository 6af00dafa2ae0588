"""What to do after a report of `debug`: a sentence, and commands that work when typed in turn."""

import shlex
from collections.abc import Sequence

from paceline.rerun.debug.evidence import Evidence, Original
from paceline.rerun.words import number
from paceline.store import checkpoints
from paceline.store.debug_reports import Report

Advice = tuple[str, list[str]]

_HUGE_WEIGHT = 1e4


def for_healthy(run: Original) -> Advice:
    """No loss has gone wrong, but other things may be worth a look."""
    history = run.history
    if run.left_at is not None:
        step, text = run.left_at, "If it did so on a NaN, examine that step:"
    elif spikes := list(history.spikes()):
        step = max(spikes, key=lambda each: each["loss"] - each["highest"])["step"]
        text = f"The loss has its largest spike at step {step}:"
    elif bad := history.not_finite(history.names):
        step = min(bad)
        text = f"But {bad[step][0]} is not finite at step {step}:"
    else:
        return "Any step can be examined:", [_typed(run, "debug", "--step", "N")]
    return text, [_typed(run, "debug", "--step", step)]


def after(report: Report, evidence: Evidence) -> Advice:
    run, step, finding = evidence.run, evidence.step, evidence.finding
    blame, command = report["blame"], shlex.join(report["command"])
    if blame in ("unsure", "unsteady"):
        if report["changed"]:
            text = "Undo those changes, or seed what they come from. For the details:"
            return text, [_typed(run, "diff")]
        text = "Check that the script resumes exactly. If it does, train on"
        text, commands = _going_back(evidence, step, text, command)
        return text, [f"paceline verify -- {command}", *commands]
    if finding is None:
        if step == 0:
            return "The script makes it so: look at how the model is made or loaded.", []
        return "Find the step that made it so:", [f"{_typed(run, 'debug')} -- {command}"]
    if blame in ("samples", "batch", "many"):
        if finding["is_stream"]:
            text = "A stream cannot skip, so filter such samples out of it, and train on"
            return _going_back(evidence, step, text, command)
        skip, what = _typed(run, "skip", "--steps", step), "the batch"
        if blame == "samples":
            skip = _typed(run, "skip", "--samples", ",".join(map(str, report["samples"])))
            what = "them" if len(report["samples"]) > 1 else "it"
        text = f"Skip {what}, and train on"
        origin = report["origin"]
        is_own = origin and not origin["library"] and "-packages" not in (origin["file"] or "")
        if origin and is_own and origin["made"] and origin["value"] != "error":
            text = f"Make that line safe for such a sample, or skip {what}, and train on"
        if finding["others_fail"]:
            text = f"Other batches fail too, so better fix the data or the code. Or skip {what}, "
            text += "and train on"
        return _going_back(evidence, step, text, command, [skip])
    if report["problem"] and (advice := _for_diverged(report, evidence, command)):
        return advice
    pdb = f"{_typed(run, 'debug', '--step', step, '--pdb')} -- {command}"
    return "To stop in the loop at this step, with its batch and weights:", [pdb]


def _for_diverged(report: Report, evidence: Evidence, command: str) -> Advice | None:
    run, step = evidence.run, evidence.step
    weight = evidence.finding["largest_weight"] if evidence.finding else 0
    if (since := run.history.diverged_at(step + 1)) is not None:
        text = f"The loss has been over ten times its first value since step {since}."
        if since < step and any(each["step"] == since for each in run.history.spikes()):
            debug = f"{_typed(run, 'debug', '--step', since)} -- {command}"
            return f"{text} Find out whether a sample made it jump:", [debug]
    elif weight > _HUGE_WEIGHT:
        text, since = f"The largest weight is {number(weight)}.", step
    elif report["blame"] == "diverged":
        text, since = "Values have grown close to overflow.", step
    else:
        return None
    scale = run.status.settings.get("lr_scale") or 1
    lower = _typed(run, "set", f"lr_scale={scale / 10:g}")
    text += " The learning rate is probably too high. Lower it, and train on"
    # The update before that step has done the harm.
    return _going_back(evidence, max(since - 1, 0), text, command, [lower])


def _going_back(
    evidence: Evidence, latest: int, text: str, command: str, changes: Sequence[str] = ()
) -> Advice:
    """Rewind to the newest checkpoint up to that step, make these changes, and go on."""
    run = evidence.run
    saved = [each.step for each in checkpoints.listed(run.folder)]
    target = max((step for step in saved if step <= latest), default=0)
    commands = [_typed(run, "rewind", "--step", target), *changes]
    if not run.is_live:
        commands = [*commands[max(saved, default=0) == target :], command]
    elif target not in saved:  # only a new process can make the first weights again
        commands = [_typed(run, "stop"), *commands, command]
    else:
        commands = [_typed(run, "pause"), *commands, _typed(run, "resume")]
    text += f" from step {target}"
    if command in commands and evidence.restarts:
        text += ', once the command has no if_exists="restart" or --restart'
    return f"{text}:", commands


def _typed(run: Original, command: str, *words: object) -> str:
    return shlex.join(["paceline", command, str(run.path), *map(str, words)])
