"""A copy of a run's folder at any fsspec URL."""

from typing import Any

from paceline.store.folder import Folder


class Mirror:
    """Every rank makes one, and only rank 0 uses it."""

    def __init__(self, url: str, folder: Folder) -> None:
        raise NotImplementedError

    def restore(self, fingerprint: dict[str, Any]) -> None:
        """The folder is locked, and may be empty. Bring it up to the mirror if that is ahead."""

    def wake(self) -> None:
        """There is something new to upload. It is called from any thread, and never waits."""

    def status(self) -> dict[str, Any]:
        """For status.json."""
        return {}

    def close(self) -> None:
        """The run has ended, and its folder is final but for status.json."""
