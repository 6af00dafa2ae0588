"""Where a saved config's code is, after its run has been moved, or copied with its project."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.config.withheld import leaves


def to_save(folders: Sequence[Path], run: Path) -> dict[str, str]:
    """Each folder by its path from the run, which a copy of the project keeps true."""
    saved = {}
    for folder in folders:
        relative = folder
        with suppress(ValueError):  # it is on another drive
            relative = Path(os.path.relpath(folder, run.resolve()))
        saved[relative.as_posix()] = str(folder)
    return saved


def found(saved: Any, run: Path, tree: dict[Any, Any]) -> list[str]:
    """The folders at the same place beside the run, if they hold what the config names."""
    run = run.resolve()
    texts = {value for _, value in leaves(tree) if isinstance(value, str)}
    if isinstance(saved, dict):
        choices = [([run / relative], folder) for relative, folder in saved.items()]
    else:
        choices = [(list(_above(run, Path(folder))), folder) for folder in saved]
    return [
        str(next((each for each in places if _holds(each, texts)), folder))
        for places, folder in choices
    ]


def _above(run: Path, folder: Path) -> Iterator[Path]:
    """For a folder that is saved by its whole path: those above the run that end as it does."""
    for parent in run.parents:
        for start in range(1, len(folder.parts) + 1):
            yield (place := parent.joinpath(*folder.parts[start:]))
            if place == folder:
                return


def _holds(folder: Path, texts: Iterable[str]) -> bool:
    def names(text: str) -> list[str]:
        module, _, rest = text.replace(":", ".").partition(".")
        inner = f"{module}/{rest.partition('.')[0]}"
        files = [f"{module}.py", f"{module}/__init__.py", f"{inner}.py", f"{inner}/__init__.py"]
        return [] if os.path.isabs(text) else [text, *files] if rest else [text]

    return any(os.path.isfile(folder / name) for text in texts for name in names(text))
