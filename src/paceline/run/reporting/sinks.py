"""Copies of the metrics for other trackers."""

from collections.abc import Iterable
from typing import Any, Protocol, Self

from paceline.store.metrics import Row
from paceline.timeline.not_exact import Warnings


class Sink(Protocol):
    """Anything that wants a copy of the metrics. A `close` method is called if there is one."""

    def write(self, rows: list[dict[str, Any]]) -> None:
        """Take rows in the order of their steps. One for an earlier step again replaces it."""


class Sinks:
    """A run's sinks, which only rank 0 enters. A tracker that is down must not cost the run."""

    def __init__(self, sinks: Iterable[Sink]) -> None:
        if not isinstance(sinks, Iterable) or isinstance(sinks, str) or hasattr(sinks, "write"):
            raise TypeError(f"sinks is {sinks!r}; it must be a list of sinks")
        self._given = list(sinks)
        for sink in self._given:
            if not hasattr(sink, "write"):
                raise TypeError(f"sinks holds {sink!r}, which has no method write(rows)")
        self._open: list[Sink] = []
        self._warnings = Warnings()

    def __enter__(self) -> Self:
        self._open = self._given
        return self

    def __exit__(self, *_: object) -> None:
        for sink in self._open:
            if hasattr(sink, "close"):
                self._call(sink, "close")

    def write(self, rows: list[Row]) -> None:
        for sink in self._open if rows else ():
            self._call(sink, "write", [dict(row) for row in rows])

    def _call(self, sink: Sink, method: str, *arguments: Any) -> None:
        try:
            getattr(sink, method)(*arguments)
        except Exception as error:
            text = f"{sink!r} failed, and may miss rows: {error!r}"
            self._warnings.once(str(id(sink)), text, UserWarning)
