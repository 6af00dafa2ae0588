"""What the loop switches, and state dicts leave out: train and eval mode, and `requires_grad`."""

from collections.abc import Iterator, Mapping
from typing import Any

from paceline.distributed.wrappers import named_modules_in, named_parameters_in


class Flags:
    """Only differences from what the script set are saved, so the script stays free to edit."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self._script = self._values()

    def changes(self) -> dict[str, bool]:
        return {key: on for key, on in self._values().items() if on != self._script.get(key)}

    def restore(self, changes: dict[str, bool]) -> None:
        """Go to the script's values with these changes, whatever has been switched since."""
        values = self._script | changes
        for key, owner, flag in self._flags():
            if key in values and getattr(owner, flag) != values[key]:
                setattr(owner, flag, values[key])

    def _values(self) -> dict[str, bool]:
        # A wrapper has the name of the module inside it, which comes later and so counts.
        return {key: getattr(owner, flag) for key, owner, flag in self._flags()}

    def _flags(self) -> Iterator[tuple[str, Any, str]]:
        for name, module in named_modules_in(self._state):
            if hasattr(module, "training"):  # a frozen TorchScript module has no mode
                yield f"{name}.training", module, "training"
        for name, parameter in named_parameters_in(self._state).items():
            yield f"{name}.requires_grad", parameter, "requires_grad"
