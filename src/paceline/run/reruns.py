"""Where `paceline verify` and `paceline debug` take hold of a run, in a script that they start."""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from paceline.data.spec import BatchSpec
from paceline.distributed.ranks import Ranks
from paceline.run.step import Step
from paceline.store import scratch
from paceline.store.metrics import Row


class Options(NamedTuple):
    """Those arguments of `Run` that a rerun replaces. It also has no sinks, mirror or config."""

    path: Path | None
    workers: int
    if_exists: str


class Access(NamedTuple):
    """What a run lets a rerun do, beyond its public methods."""

    ranks: Ranks
    # The step in progress once more, seeded as before, with the global batch of this spec, read in
    # this process. Within the block, what the loop logs is kept apart, and all else that it asks
    # of the run is ignored. Afterwards the real step is in progress again. A collective.
    repeat: Callable[[BatchSpec], AbstractContextManager[Step]]
    # The numbers that this rank has logged so far in the step in progress, or in its repeat.
    logged: Callable[[], Row]
    # The intervals in time that have fired, such as "30 seconds".
    timers: Callable[[], list[str]]
    # Write the metrics and leave the folder, as `__exit__` does after this error, if any.
    close: Callable[[BaseException | None], None]


class Rerun(Protocol):
    """What a run calls, in a process that is a rerun."""

    step_seconds: float | None  # if given, the run's clock reads so much for each finished step

    def options(self, given: Options) -> Options:
        """Called first, as a `Run` is made."""

    def steps(self, run: Any, steps: Iterator[Step], access: Access) -> Iterator[Step]:
        """What the loop gets in place of these steps."""

    def leave(self, run: Any, error: BaseException | None) -> None:
        """Called first, as the `with` block is left. It may close the run and end the process."""


@cache
def current() -> Rerun | None:
    """None, unless one of the two commands has started this process."""
    if (given := scratch.Instructions.from_environment()) is None:
        return None
    rerun: Rerun = pkgutil.resolve_name(given.recorder)(given)
    return rerun
