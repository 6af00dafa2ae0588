"""A run's metrics, config, texts and images in MLflow."""

import os
import posixpath
import random
import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.followers.tracker import RunInfo
from paceline.integrations.append_only import Sent, renamed
from paceline.store.configs import flat
from paceline.store.extras import missing_extra
from paceline.store.media_log import Media
from paceline.store.secrets import masked

try:
    import mlflow
    from mlflow.entities import Metric, Param, RunTag
    from mlflow.exceptions import MlflowException
except ModuleNotFoundError as error:
    raise ImportError(missing_extra("MLflowSink", "mlflow")) from error

__all__ = ["MLflowSink"]

_ID = "paceline.id"
_REFUSED = re.compile(r"[^/\w.\- ]" if sys.platform == "win32" else r"[^/\w.\- :]")
_LONGEST_NAME, _LONGEST_VALUE = 250, 6000
_ENDINGS = {"failed": "FAILED", "interrupted": "KILLED"}

# Its telemetry draws from `random` on a thread of its own, which may be in the middle of a step.
if telemetry := sys.modules.get("mlflow.telemetry.client"):
    vars(telemetry)["random"] = random.Random()


class MLflowSink:
    """Sends a run's metrics and config to MLflow: one MLflow run across resumes, each step once.

    Args:
        tracking_uri: The server or the database. By default, `mlflow.get_tracking_uri()`, which
            reads MLFLOW_TRACKING_URI.
        experiment: The experiment's name. It is created if needed. By default, that of
            MLFLOW_EXPERIMENT_ID or MLFLOW_EXPERIMENT_NAME, or else MLflow's default one.
        run_name: By default, the name of the run's folder.
        tags: Tags for the MLflow run.

    >>> import mlflow
    >>> sink = MLflowSink(experiment="tutorial")
    >>> plan = Plan(torch.arange(10.0), batch_size=2)
    >>> with Run("runs/flow", plan, {}, config={"lr": 0.1}, sinks=[sink]) as run:
    ...     for step in run:
    ...         run.log(seen=2 * (step.index + 1))
    >>> (found,) = mlflow.search_runs(experiment_names=["tutorial"], output_format="list")
    >>> found.data.params, found.data.metrics["seen"]
    ({'lr': '0.1'}, 10.0)
    """

    def __init__(
        self,
        tracking_uri: str | os.PathLike[str] | None = None,
        experiment: str | None = None,
        run_name: str | None = None,
        *,
        tags: dict[str, Any] | None = None,
    ) -> None:
        self._uri = os.fspath(tracking_uri or mlflow.get_tracking_uri())
        self._experiment, self._run_name = experiment, run_name
        self._tags = masked({name: str(value) for name, value in (tags or {}).items()})
        self._run: RunInfo | None = None  # while it is attached
        self._id = self._status = ""  # of the MLflow run
        self._sent: Sent
        self._held: dict[str, int] = {}  # the last step that MLflow has of each metric
        self._keys: dict[str, str] = {}  # MLflow's name for each of the run's

    def __repr__(self) -> str:
        return f"MLflowSink({masked(self._uri)!r})"

    def write(self, rows: list[dict[str, Any]]) -> None:
        """Send the values that MLflow does not have yet."""
        if self._run is None:
            self._attach(RunInfo(), 0)
        for row in self._sent.added(rows):
            for name in row.keys() - {"step"}:
                if row["step"] < self._held.get(self._key(name), -1):
                    self._sent.differs(row["step"], f"has no {name} there")
        held, now = dict(self._held), int(1000 * time.time())
        metrics = []
        for row in rows:
            for name, value in row.items():
                if name != "step" and row["step"] > held.get(key := self._key(name), -1):
                    metrics.append(Metric(key, float(value), now, row["step"]))
                    held[key] = row["step"]
        if metrics and self._status != "RUNNING":
            self._client.update_run(self._id, "RUNNING")
            self._status = "RUNNING"
        self._client.log_batch(self._id, metrics, synchronous=True)
        self._held = held
        self._sent.add(rows)

    def close(self) -> None:
        """Give the MLflow run the status with which the run has ended."""
        run, self._run = self._run, None
        if run is not None:
            self._sent.close()
            if (status := _ENDINGS.get(run.status, "FINISHED")) != self._status:
                self._client.set_terminated(self._id, status)

    def _attach(self, run: RunInfo, start: int) -> int:
        self._client = mlflow.MlflowClient(self._uri)
        found = self._find_or_create(run)
        is_new = run is not self._run or found.info.run_id != self._id
        self._id, self._status = found.info.run_id, found.info.status
        # MLflow gives each metric's value at its highest step.
        self._held = {metric.key: metric.step for metric in found.data.to_proto().metrics}
        held = max(self._held.values(), default=None)
        if is_new:
            name, is_own = (
                f"the MLflow run {found.info.run_name!r}",
                found.data.tags.get(_ID) == run.id,
            )
            self._sent = Sent(run, start, name, self._id, held, is_own=is_own)
            self._run, self._keys = run, {}
        self._send_config(run, found.data.params)
        return self._sent.wanted_from(start)

    def _show(self, item: Media) -> None:
        is_text = isinstance(item.value, str)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"step-{item.step:06d}.{'txt' if is_text else 'png'}")
            path.write_bytes(item.value.encode() if isinstance(item.value, str) else item.value)
            self._client.log_artifact(self._id, str(path), f"shown/{self._key(item.name)}")

    def _find_or_create(self, run: RunInfo) -> Any:
        client = self._client
        if given := os.environ.get("MLFLOW_RUN_ID"):
            return client.get_run(given)
        experiment = self._experiment_id()
        for found in client.search_runs([experiment], f"tags.`{_ID}` = '{run.id}'"):
            return client.get_run(found.info.run_id)
        tags = self._tags | {_ID: run.id}
        name = self._run_name or run.name or f"run-{run.id[:8]}"
        return client.create_run(experiment, tags=tags, run_name=name)

    def _experiment_id(self) -> Any:
        if not self._experiment and (given := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return given
        if not (name := self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")):
            return "0"
        if found := self._client.get_experiment_by_name(name):
            return found.experiment_id
        with suppress(MlflowException):  # another run of a sweep may have made it just now
            return self._client.create_experiment(name)
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)

    def _send_config(self, run: RunInfo, held: dict[str, str]) -> None:
        """A parameter cannot be changed, so a new value for it becomes a tag."""
        config = {self._key(k): str(v)[:_LONGEST_VALUE] for k, v in flat(run.config).items()}
        new = [Param(key, value) for key, value in config.items() if key not in held]
        changed = [
            RunTag(key, value) for key, value in config.items() if held.get(key, value) != value
        ]
        self._client.log_batch(self._id, params=new, tags=changed, synchronous=True)

    def _key(self, name: str) -> str:
        if (key := self._keys.get(name)) is None:
            is_path = posixpath.normpath(name) == name != "." and not name.startswith(("/", ".."))
            key = name
            if _REFUSED.search(name) or not is_path or len(name) > _LONGEST_NAME:
                parts = filter(None, re.sub(r"[^/\w\- ]", "_", name[:200]).split("/"))
                key = renamed(name, "/".join(parts))
                self._sent.warn(f"name {name}", f"cannot take the name {name!r}, and uses {key!r}")
            self._keys[name] = key
        return key
