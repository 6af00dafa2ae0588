"""A run under `paceline verify`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.run.step import Step
from paceline.store.folder import PathLike

if TYPE_CHECKING:
    from paceline.run.run import Run


class Trial:
    """One of the runs of a script that `paceline verify` compares."""

    @staticmethod
    def from_environment() -> "Trial | None":
        """None unless `paceline verify` has started this process."""
        return None

    def options(self, path: PathLike | None, workers: int) -> tuple[Path | None, int]:
        """The folder and the number of workers to use in place of the script's own."""
        raise NotImplementedError

    def watch(self, run: "Run", steps: Iterator[Step]) -> Iterator[Step]:
        """The steps, with a record of each."""
        raise NotImplementedError

    def leave(self, run: "Run", error: BaseException | None) -> None:
        """Called when the run has been closed."""
        raise NotImplementedError
