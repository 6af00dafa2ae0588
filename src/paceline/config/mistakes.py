"""Collecting a config's mistakes, so that they are all reported together."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from paceline.config.errors import ConfigError, raised_within
from paceline.config.withheld import PREFIX


class Mistake(Exception):
    """What is wrong under a key. Raise it where validation cannot continue."""

    def __init__(self, key: str, text: str) -> None:
        super().__init__(f"{key}: {text}")
        self.key, self.text = key, text


class Mistakes:
    """The mistakes of one config."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._found: dict[str, str] = {}
        self._misspelt: list[str] = []
        self._secrets: dict[Any, Any] = {}

    def add(self, key: str, text: str) -> None:
        # A value that could not be resolved is a mistake once, and not again for being absent.
        self._found.setdefault(key, text)

    def hide(self, secrets: Mapping[Any, Any]) -> None:
        """Values that a mistake may quote, each with what to show in its place."""
        self._secrets |= secrets

    def misspelt(self, key: str) -> None:
        """Mark a key as absent only because of a typo that is already recorded."""
        self._misspelt.append(key)

    def any_at(self, *keys: str) -> bool:
        """Whether a mistake is at, above or below these keys. Checks that need them are skipped."""
        return any(
            f"{known}.".startswith(f"{key}.") or key.startswith(f"{known}.")
            for known in [*self._found, *self._misspelt]
            for key in keys
        )

    @contextmanager
    def noted(self, key: str) -> Iterator[None]:
        """Record a mistake that the block raises, and continue after the block."""
        try:
            with blamed_on(key):
                yield
        except Mistake as mistake:
            self.add(mistake.key, mistake.text)

    def sort(self, keys: Sequence[str]) -> None:
        """Report in the order of these top-level keys."""
        order = {key: place for place, key in enumerate(keys)}
        found = sorted(self._found.items(), key=lambda item: order.get(item[0].split(".")[0], -1))
        self._found = dict(found)

    def report(self) -> None:
        """Raise ConfigError if there are any."""
        if self._found:
            raise ConfigError(self._name, [(k, self._hidden(t)) for k, t in self._found.items()])

    def _hidden(self, text: str) -> str:
        for secret, shown in self._secrets.items():
            if isinstance(secret, str):
                text = text.replace(repr(secret), repr(shown.removeprefix(PREFIX)))
        return text


@contextmanager
def blamed_on(key: str) -> Iterator[None]:
    """A value that paceline or torch refuses is a Mistake. The user's own errors pass through."""
    try:
        yield
    except Mistake:
        raise
    except Exception as error:
        refused = isinstance(error, ValueError | TypeError | LookupError | RuntimeError)
        if refused and raised_within(error, ("torch", "numpy", "sklearn")):
            raise Mistake(key, str(error)) from None
        if not hasattr(error, "__notes__"):
            error.add_note(f"while making the config's `{key}`")
        raise


@dataclass(frozen=True)
class Where:
    """The place in a config that is being read. `where / "lr"` is one level down."""

    key: str
    folders: tuple[Path, ...]
    mistakes: Mistakes
    supplied: tuple[str, ...] = ()  # the arguments that paceline passes to targets here

    def __truediv__(self, name: object) -> "Where":
        return replace(self, key=f"{self.key}.{name}".removeprefix("."))

    def add(self, text: str) -> None:
        self.mistakes.add(self.key, text)


def closest(given: Any, known: Iterable[str]) -> str | None:
    """The known name that was most likely meant, whatever its letter case."""
    names = {name.lower(): name for name in known}
    close = get_close_matches(str(given).lower(), names, n=1)
    return names[close[0]] if close else None


def suggestion(given: Any, known: Iterable[str]) -> str:
    """What to say after a name that is not known."""
    known = list(known)
    if not isinstance(given, str):
        return "a comma in a number starts a new key; write 0.5 or 10000"
    if ":" in given or "=" in given:
        return "write `key: value`, with a space after the colon"
    if close := closest(given, known):
        return f"did you mean {close!r}?"
    return f"there are {', '.join(known)}" if 0 < len(known) <= 24 else "check its spelling"
