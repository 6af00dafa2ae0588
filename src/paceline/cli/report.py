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

from paceline.store.control import LIVE, Control, Status
from paceline.store.folder import Folder
from paceline.store.text import printable

_SLOW = 5.0  # seconds without a report, after which a live run is said to be in a long step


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
    gone = (
        "its process was killed or crashed; start it again to resume"
        if status.status == "dead"
        else ""
    )
    rows = {
        "reason": status.reason or gone,
        "time": spent,
        "process": process,
        "checkpoint": "" if status.checkpoint is None else f"at step {status.checkpoint}",
        "plan": _plan(status.plan),
        "weights": pairs(status.plan.get("weights") or {}),
        "mirror": pairs(status.mirror or {}),
        "metrics": pairs(status.metrics),
        "rates": pairs(status.rates),
        "set": pairs(status.settings),
        "knobs": pairs({k: status.settings.get(k, v) for k, v in status.knobs.items()}),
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
