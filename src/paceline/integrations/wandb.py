"""A run's metrics, config, texts and images in Weights & Biases."""

import html
import inspect
import io
import os
import sys
from pathlib import Path
from typing import Any

from paceline.followers.tracker import RunInfo
from paceline.integrations.append_only import Sent, renamed
from paceline.store.configs import as_data
from paceline.store.extras import missing_extra
from paceline.store.media_log import Media
from paceline.store.secrets import masked

try:
    import PIL.Image
    import wandb

    from paceline.integrations import wandb_files
except ModuleNotFoundError as error:
    raise ImportError(missing_extra("WandbSink", "wandb")) from error

__all__ = ["WandbSink"]

_RESERVED = {"", "_step", "_runtime", "_timestamp", "_wandb"}
_FINISH_TIMEOUT = 30.0  # seconds


class WandbSink:
    """Sends a run's metrics and config to W&B: one W&B run across resumes, each step once.

    Args:
        project: The W&B project. By default, that of WANDB_PROJECT.
        **options: Other keywords of `wandb.init`, such as `entity`, `name`, `tags`, `mode` and
            `dir`. By default the id is the run's own, and the name is that of its folder.

    >>> plan, sink = Plan(torch.arange(10.0), batch_size=2), WandbSink("tutorial", mode="offline")
    >>> with Run("runs/biases", plan, {}, config={"lr": 0.1}, sinks=[sink]) as run:
    ...     for step in run:
    ...         run.log(mean=step.batch.mean())
    """

    def __init__(self, project: str | None = None, **options: Any) -> None:
        if unknown := options.keys() - inspect.signature(wandb.init).parameters.keys():
            raise TypeError(f"WandbSink got {min(unknown)!r}, which is no keyword of wandb.init")
        self._options = {k: v for k, v in {"project": project, **options}.items() if v is not None}
        if not isinstance(config := self._options.get("config", ""), str):  # which names a file
            self._options["config"] = masked(as_data(config))
        self._script = {
            "program": sys.argv[0],
            "x_stats_pid": os.getpid(),
        }  # not the helper process
        self._run: RunInfo | None = None  # while it is attached
        self._wandb: Any = None
        self._sent: Sent
        self._last_row = -1  # the last step for which W&B has a row
        self._open = 0  # W&B takes nothing for an earlier step

    def __repr__(self) -> str:
        return f"WandbSink({self._options.get('project')!r})"

    def write(self, rows: list[dict[str, Any]]) -> None:
        """Send the values that W&B does not have yet."""
        if self._run is None:
            self._attach(RunInfo(), 0)
        gained = {row["step"]: row for row in self._sent.added(rows)}
        for row in rows:
            step = row["step"]
            if step > self._last_row:
                self._log(step, row)
                self._last_row = step
            elif step in gained and step >= self._open:
                self._log(step, gained[step])
            elif step in gained and step == self._last_row:
                self._summarize(step, gained[step])
            elif step in gained:
                self._sent.differs(step, f"has no {min(gained[step].keys() - {'step'})} there")
        self._sent.add(rows)

    def close(self) -> None:
        """Finish the W&B run."""
        run, theirs, self._run, self._wandb = self._run, self._wandb, None, None
        if run is not None:
            self._sent.close()
        if theirs is not None:
            theirs.finish(exit_code=int(run is not None and run.status == "failed"))

    def _attach(self, run: RunInfo, start: int) -> int:
        if run is not self._run:
            self._wandb = theirs = self._init(run)
            if theirs.offline:
                held = wandb_files.last_step(Path(theirs.settings.wandb_dir), theirs.id)
            else:  # `theirs.step` is 0 until something is logged
                held = theirs.summary.get("_step") if theirs.resumed else None
            self._last_row = -1 if held is None else held
            self._open = self._last_row + 1
            key = f"{theirs.settings.project}/{theirs.id}"
            name = f"the W&B run {theirs.id!r}"
            self._sent = Sent(run, start, name, key, held, is_own=theirs.id == run.id)
            self._run = run
        return self._sent.wanted_from(start)

    def _show(self, item: Media) -> None:
        if item.step >= self._open:
            media: Any
            if isinstance(item.value, str):
                media = wandb.Html(f"<pre>{html.escape(item.value)}</pre>", data_is_not_path=True)
            else:
                media = wandb.Image(PIL.Image.open(io.BytesIO(item.value)))
            self._log(item.step, {item.name: media})

    def _init(self, run: RunInfo) -> Any:
        options = {
            **_unless_set(
                id=("WANDB_RUN_ID", run.id),
                name=("WANDB_NAME", run.name),
                resume=("WANDB_RESUME", "allow"),
            ),
            "reinit": "create_new",  # the script's own `wandb.run` is left alone
            "allow_val_change": True,
            **self._options,
        }
        # With no timeout, a server that is down would keep the process from ever exiting.
        settings = _unless_set(
            finish_timeout=("WANDB_FINISH_TIMEOUT", _FINISH_TIMEOUT),
            save_code=("WANDB_SAVE_CODE", False),
        )
        settings |= {"finish_timeout_raises": True, **self._script}
        for key, ours in (("config", run.config), ("settings", settings)):
            if isinstance(given := options.get(key, {}), dict):
                options[key] = ours | given
        if options.keys() & {"fork_from", "resume_from"}:
            options.pop("resume", None)
        return wandb.init(**options)

    def _log(self, step: int, row: dict[str, Any]) -> None:
        """The step stays open for more values, until a later one is logged."""
        self._wandb.log(self._named(row), step=step, commit=False)
        self._open = step

    def _summarize(self, step: int, row: dict[str, Any]) -> None:
        values = self._named(row)
        self._wandb.summary.update(values)
        text = f"has closed step {step}, so {', '.join(map(repr, values))} went to its summary only"
        self._sent.warn("closed", text)

    def _named(self, row: dict[str, Any]) -> dict[str, Any]:
        values = {name: value for name, value in row.items() if name != "step"}
        for name in _RESERVED & values.keys():
            values[key := renamed(name, name.lstrip("_"))] = values.pop(name)
            self._sent.warn(f"name {name}", f"cannot take the name {name!r}, and uses {key!r}")
        return values


def _unless_set(**defaults: tuple[str, Any]) -> dict[str, Any]:
    """The values of those (variable, value) whose environment variable is not set."""
    return {key: value for key, (variable, value) in defaults.items() if variable not in os.environ}
