"""Which errors are printed as one line, and which keep their traceback."""

import re
from collections.abc import Collection, Sequence
from traceback import walk_tb

from paceline.store.secrets import masked
from paceline.store.text import printable

_OWN_PACKAGES = {"paceline", "click", "contextlib", "pathlib", "shutil", "os"}


class ConfigError(Exception):
    """All the mistakes that were found in a config, as (key, what is wrong)."""

    def __init__(self, name: str, mistakes: Sequence[tuple[str, str]]) -> None:
        count = "a mistake" if len(mistakes) == 1 else f"{len(mistakes)} mistakes"
        lines = [f"{masked(name)} has {count}"]
        lines += [f"  {masked([key])[0]}: {masked(text)}" for key, text in mistakes]
        super().__init__("\n".join(map(printable, lines)))


def first_clause(error: Exception) -> str:
    """What went wrong, on one line and without the advice for a script."""
    return re.split(r"[.;] ", " ".join(str(error).strip('"').split()))[0][:300]


def raised_within(error: BaseException, packages: Collection[str] = ()) -> bool:
    """Whether its traceback has only frames of paceline and of these packages."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return {module.partition(".")[0] for module in modules} <= {*_OWN_PACKAGES, *packages}


def is_refusal(error: Exception) -> bool:
    """Whether paceline raised it on purpose, so that a traceback would add nothing."""
    # An error from a worker has only our frames, and carries the user's as a cause or a note.
    relayed = error.__cause__ is not None or hasattr(error, "__notes__")
    expected = isinstance(error, ValueError | RuntimeError | OSError | FloatingPointError)
    return expected and not relayed and raised_within(error)
