"""The warning that a run will not repeat, or is ignoring what its user plainly meant."""

import warnings


class NotExact(UserWarning):
    """The run will not resume or repeat exactly, or it ignores something that you plainly meant.

    It comes once for each cause, with the step and the remedy. To make it an error, call
    `warnings.simplefilter("error", NotExact)`.

    >>> import warnings
    >>> size = [2]
    >>> plan = Plan(torch.arange(4), batch_size=lambda epoch: size[0], epochs=2)
    >>> with warnings.catch_warnings(record=True) as caught, Run(None, plan, {}) as run:
    ...     warnings.simplefilter("always")
    ...     for step in run:
    ...         size[0] = 4
    >>> [warning.category.__name__ for warning in caught]
    ['NotExact']
    """


class Warnings:
    """Warns once for each cause."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __contains__(self, cause: str) -> bool:
        return cause in self._given

    def once(self, cause: str, text: str, category: type[Warning] = NotExact) -> None:
        if cause not in self._given:
            self._given.add(cause)
            warnings.warn(text, category, stacklevel=2)
