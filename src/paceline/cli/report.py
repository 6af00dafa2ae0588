"""What the commands print about a run. Users' names and values stay plain text."""

import json
import math
import shlex
import time
from collections.abc import Mapping
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

from paceline.store.control import Control, Status
from paceline.store.folder import Folder
from paceline.store.steering.lifecycle import LIVE
from paceline.store.text import printable

_SLOW = 5.0  # seconds without a report, after which a live run is said to be in a long step
_MOST_AHEAD = 8
_NOT_FINITE = "the weights, since step %d; `paceline debug` finds the cause"
_WHY = {
    "dead": "its process was killed or crashed; start it again to resume",
    "new": "it has not been started yet; run its script on this folder",
}


def as_text(status: Status) -> str:
    """A headline, and a line for each thing that is known."""
    total = "" if status.total_steps is None else f" of {status.total_steps}"
    epoch = "" if status.epoch is None else f", epoch {status.epoch}"
    live = status.status in LIVE
    spent = _clock(status.seconds) if status.seconds else ""
    if live and spent and status.seconds_left is not None:
        spent += f", {_clock(status.seconds_left)} to go"
    process = f"{status.pid} on {status.host}" if live else ""
    silence = time.time() - (status.updated or math.inf)
    if status.status == "running" and silence > _SLOW:
        process += f", alive but silent for {_clock(silence)}"
    ahead = status.ahead[:_MOST_AHEAD]
    rows = {
        "reason": status.reason or _WHY.get(status.status, ""),
        "not finite": "" if (since := status.not_finite_since) is None else _NOT_FINITE % since,
        "time": spent,
        "process": process,
        "checkpoint": "" if status.checkpoint is None else f"at step {status.checkpoint}",
        "plan": _plan(status.plan),
        "weights": pairs(status.plan.get("weights") or {}),
        "mirror": pairs(status.mirror or {}),
        "metrics": pairs(status.metrics),
        "rates": pairs(status.rates),
        "set": _settings(status),
        "ahead": "; ".join(f"{exact(_flat(e['values']))} from step {e['step']}" for e in ahead),
        "knobs": exact({k: status.settings.get(k, v) for k, v in status.knobs.items()}),
    }
    lines = [f"{status.status} at step {status.next_step}{total}{epoch}"]
    lines += [f"  {name:<12}{text}" for name, text in rows.items() if text]
    return "\n".join(map(printable, lines))


def as_json(status: Status) -> str:
    return strict_json(asdict(status))


def strict_json(value: Any) -> str:
    """In which a number that is not finite is "NaN", "Infinity" or "-Infinity"."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=str))


def pairs(values: Mapping[str, Any]) -> str:
    """As in `loss=0.25  mode=easy`."""
    texts = {key: f"{v:.5g}" if isinstance(v, float) else v for key, v in values.items()}
    return printable("  ".join(f"{key}={text}" for key, text in texts.items()))


def exact(values: Mapping[str, Any]) -> str:
    """As `pairs`, with no number rounded."""
    is_rounded = (k for k, v in values.items() if isinstance(v, float) and float(f"{v:.5g}") != v)
    return pairs({**values, **{key: repr(values[key]) for key in is_rounded}})


def _flat(values: Mapping[str, Any]) -> dict[str, Any]:
    """A change as it was typed."""
    return {**{key: values[key] for key in values if key != "end"}, **values.get("end", {})}


def _settings(status: Status) -> str:
    """What is set, with a word on each setting that does not do what it seems to."""
    texts, values = [], status.settings
    for key, value in values.items():
        note = "" if value is not None else " (this group is exempt)"
        if key.endswith(".lr_scale") and value is not None:
            target = key.removesuffix(".lr_scale")
            groups = [f"{target}.{n}" for n in range(status.optimizers.get(target, 0))] or [target]
            pins = [values.get(f"{g}.lr", values.get(f"{g.rpartition('.')[0]}.lr")) for g in groups]
            if hidden := [g for g, pin in zip(groups, pins, strict=True) if pin is not None]:
                where = "" if hidden == groups else f" for {', '.join(hidden)}"
                note = f" (ignored{where} while lr is set)"
        texts.append(exact({key: value}) + note)
    return "  ".join(texts)


def branched(folder: Path, start: int) -> str:
    """How to train a fork or a replay."""
    config = Folder(folder).config
    command = shlex.join(["paceline", "train", str(config)])
    how = f"train it with: {command}" if config.exists() else "point your script at it"
    lines = [f"{folder} will start at step {start}; {how}"]
    if reopened := Control(folder).journal()[-1].get("reopened_at"):
        lines.append(
            f"It has the plan that held at that step. Its parent was reopened with another at step "
            f"{' and '.join(map(str, reopened))}; to follow it, do the same there, with reopen=True"
        )
    return "\n".join(map(printable, lines))


def command(purpose: str, *words: object) -> str:
    """A hint, with a command that can be pasted into a shell."""
    return printable(f"{purpose}: {shlex.join(['paceline', *map(str, words)])}")


def _plan(plan: Mapping[str, Any]) -> str:
    """The plan in force, with what has been changed and skipped."""
    phrases = {
        "batch_size": "batch size {}",
        "epochs": "epochs: {}",
        "sampler": "{}",
        "changed_at": "last changed at step {}",
        "skipped_steps": "skipped steps: {}",
        "skipped_samples": "skipped samples: {}",
    }
    known = {
        key: value for key, value in plan.items() if value or (key, value) == ("changed_at", 0)
    }
    return ", ".join(phrase.format(known[key]) for key, phrase in phrases.items() if key in known)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
