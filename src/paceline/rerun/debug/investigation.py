"""The command's side of `debug`: which steps to rerun, and starting the script until it is done."""

import sys
from collections.abc import Sequence
from pathlib import Path

from paceline.rerun.debug import own_files
from paceline.rerun.debug.evidence import Evidence, Original
from paceline.rerun.debug.task import FOLDER, RECORDER, Outcome, Task, is_bad, joined, outcome_of
from paceline.rerun.debug.wording import report_of
from paceline.rerun.launch import Failed, Launch, Script, Start, script
from paceline.store import branch, debug_reports
from paceline.store.control import Control
from paceline.store.debug_reports import Report
from paceline.store.text import printable


def task_for(run: Original, steps: range | None) -> Task | None:
    """To examine these steps or, by default, the one at which the run went wrong, if it has."""
    history, spike = run.history, None
    if steps is None:
        bad = history.not_finite(history.telling)
        signs = *bad, run.failed_at, run.status.not_finite_since
        if not (suspects := [step for step in signs if step is not None]):
            return None
        last = min(suspects)
        first = history.last_healthy(last)  # an update that goes wrong shows only in the next loss
    else:
        if steps.start > run.reached:
            raise ValueError(f"{run.path} has no step {steps.start}; its last is {run.reached}")
        first, last = steps.start, min(steps.stop, run.status.total_steps or steps.stop) - 1
        bad = history.not_finite(history.names)
        spike = next((each for each in history.spikes() if each["step"] in steps), None)
    names = {name for step, names in bad.items() if first <= step <= last for name in names}
    return Task(
        run=str(run.path.resolve()),
        first=first,
        last=last,
        spike=spike,
        loss=history.loss,
        names=list(dict.fromkeys([history.loss or "loss", *sorted(names)])),
        gradients=False,
        ceiling=history.ceiling(last),
        save_at=run.failed_at,
        failure=None if run.failed_at is None else run.status.reason,
        restarts=0,
        known={},
        pdb=None,
    )


def investigate(
    run: Original, task: Task, launch: Launch, command: Sequence[str], *, is_asked: bool
) -> Report:
    """Rerun the script, and keep the report in the run's folder.

    Unless its steps were asked for, the task's are only a first guess.
    """
    with script(launch, run.path.resolve()) as own, own_files.kept(run, _say):
        evidence = Evidence(run, own.runs / FOLDER, task, is_asked)
        _rerun(own, evidence, task["first"] if is_asked else task["last"])
        # The state may have gone wrong long before any logged value shows it.
        while not is_asked and (step := evidence.spoilt_at) and evidence.agrees_until(step):
            earlier = task | {"first": 0, "last": step - 1, "gradients": evidence.is_accumulated}
            evidence = Evidence(run, own.runs / FOLDER, earlier, is_asked)
            _rerun(own, evidence, step - 1)
        report = report_of(evidence, command)
        files = evidence.finding and Path(evidence.finding["files"])
        trace = {"step": report["step"], "repeats": evidence.is_sure(), "values": evidence.trace()}
        try:
            debug_reports.write(run.folder, report, files or None, trace)
        except OSError as error:
            _say(f"The report cannot be kept in {run.path}: {error.strerror}.")
    return report


def stop_in_debugger(run: Original, task: Task, launch: Launch, rank: int) -> None:
    """Give the script the terminal, and stop it in its loop at the task's first step."""
    with script(launch, run.path.resolve()) as own, own_files.kept(run, _say):
        step = branch.copy_for_rerun(run.path, own.runs / FOLDER, task["first"])
        _say(f"Rerunning from step {step}, to stop at step {task['first']}.")
        start = own.start(RECORDER, {**task, "pdb": rank, "save_at": None}, terminal=True)
    if not start.records:
        raise start.failure()


def _rerun(own: Script, evidence: Evidence, latest: int) -> None:
    """From a checkpoint up to step `latest`, and again whenever an attempt ends the process."""
    own.forget_runs()
    evidence.start = branch.copy_for_rerun(evidence.run.path, evidence.copy, latest)
    task = evidence.task | {"first": max(evidence.task["first"], evidence.start)}
    _say(f"Rerunning from step {evidence.start} to step {task['last']}, in a scratch folder.")
    while True:
        start = own.start(RECORDER, dict(task))
        if not start.records and start.status == 0:
            what = f"never iterated over the Run of {evidence.run.path}"
            raise Failed(what, "Give the command that made that run.", start.output)
        if not start.records:
            raise start.failure()
        evidence.add(start.records, Control(evidence.copy).metrics(evidence.start))
        if evidence.finding and is_bad(evidence.finding["outcome"]):
            return
        if (cut := _cut_short(start)) is None:
            break
        step, known = cut
        task |= {"first": step, "save_at": step, "known": task["known"] | known}
        task["restarts"] += 1
        _say(f"Step {step} has ended the script. Starting it again ({task['restarts']}).")
    if evidence.spoilt_at is None and not start.is_complete:
        raise start.failure()
    if evidence.spoilt_at is None and evidence.finding is None:
        what = f"ended at step {start.records[0].end['next_step']}, before step {task['last']}"
        raise Failed(what, "Give the command that made the run.", start.output)


def _cut_short(start: Start) -> tuple[int, dict[str, Outcome]] | None:
    """If an attempt has ended the process: its step, and every outcome of this start."""
    if start.status is None:
        return None
    lines = start.records[0].lines
    known = {line["attempt"]: line["outcome"] for line in lines if "attempt" in line}
    if ended := [line for record in start.records for line in record.lines if "ended" in line]:
        outcome = joined([line["outcome"] for line in ended])
        return ended[0]["at"], known | {ended[0]["attempt"]: outcome}
    if begun := [line for line in lines if "begun" in line and line["begun"] not in known]:
        outcome = outcome_of(f"the process died, with exit status {start.status}")
        return begun[-1]["at"], known | {begun[-1]["begun"]: outcome}
    return None


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
