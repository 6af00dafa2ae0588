"""Text and images from `run.show`: a line in shown.jsonl for each step, and PNG files in shown/."""

import re
import shutil
from hashlib import sha256
from itertools import chain
from typing import Any, NamedTuple

from paceline.store import metrics
from paceline.store.files import replacing
from paceline.store.folder import Folder


class Media(NamedTuple):
    step: int
    name: str
    value: str | bytes  # text, or a PNG


def read(folder: Folder, since: int = 0) -> list[dict[str, Any]]:
    """By step: `step`, `name`, and either `text` or the file name of an `image`."""
    return [
        {"step": row["step"], "name": name, **value}
        for row in chain.from_iterable(metrics.read(folder.media_index, since))
        for name, value in row.items()
        if isinstance(value, dict) and ("text" in value or _is_image(value.get("image")))
    ]


def load(folder: Folder, entry: dict[str, Any]) -> Media:
    """An entry of `read`, with its image."""
    value = entry["text"] if "text" in entry else (folder.media / entry["image"]).read_bytes()
    return Media(entry["step"], entry["name"], value)


def _is_image(name: Any) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{32}\.png", str(name)))


def images(folder: Folder, stop: int) -> set[str]:
    """The files in shown/ that belong to the steps before `stop`."""
    named = {each["image"] for each in read(folder) if "image" in each and each["step"] < stop}
    return {name for name in named if (folder.media / name).exists()}


def copy(source: Folder, target: Folder, stop: int) -> None:
    """Give `target` what the steps before `stop` have shown."""
    if source.media_index.exists():
        shutil.copyfile(source.media_index, target.media_index)
        metrics.Writer(target.media_index, stop)
        for name in images(source, stop):
            target.media.mkdir(exist_ok=True)
            shutil.copyfile(source.media / name, target.media / name)


class Writer:
    """Opening it truncates the index from step `start` on. It makes no file until it needs one."""

    def __init__(self, folder: Folder, start: int) -> None:
        self._folder, self._start = folder, start
        self._index = self._open() if folder.media_index.exists() else None

    def append(self, item: Media) -> None:
        """Another of the same step and name replaces the first."""
        if isinstance(item.value, str):
            value = {"text": item.value}
        else:
            # A step that is repeated after a resume gives the same image, and so the same file.
            value = {"image": f"{sha256(item.value).hexdigest()[:32]}.png"}
            self._folder.media.mkdir(exist_ok=True)
            with replacing(self._folder.media / value["image"], binary=True) as file:
                file.write(item.value)
        self._index = self._index or self._open()
        self._index.append([{"step": item.step, item.name: value}])

    def _open(self) -> metrics.Writer:
        return metrics.Writer(self._folder.following(self._folder.media_index), self._start)
