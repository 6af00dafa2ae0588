"""A step's samples: others to put in their place, and how to show them in a report."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paceline.data.plan.feed import Feed
from paceline.data.spec import BatchSpec
from paceline.rerun.debug.search import COPIES
from paceline.rerun.debug.tensors import described
from paceline.rerun.observe import leaves
from paceline.run.reporting.media import encoded
from paceline.store.debug_reports import Preview

_MOST_CHARACTERS = 300
_SMALLEST_IMAGE = 8


class Samples:
    """They go by their dataset indices or, in a stream, by their positions in the epoch."""

    def __init__(self, feed: Feed, step: int) -> None:
        self._feed = feed
        self.spec = spec = next(feed.specs(step, step + 1))
        self.is_stream = isinstance(spec.items, list)
        self._ids = np.arange(len(spec.items)) + spec.position if self.is_stream else spec.items
        self.all: list[int] = list(dict.fromkeys(self._ids.ravel().tolist()))
        self._stand_ins = cache(self._drawn)

    def has_draw(self, draw: int) -> bool:
        return self._stand_ins(draw) is not None

    def replacing(self, samples: Sequence[int], draw: int) -> BatchSpec:
        """The others keep their places, and so their augmentation and their dropout."""
        if not samples:
            return self.spec
        chosen, own, others = np.isin(self._ids, samples), self.spec.items, self._stand_ins(draw)
        if self.is_stream:
            rows = zip(chosen, others, own, strict=True)
            return self.spec._replace(items=[new if goes else old for goes, new, old in rows])
        return self.spec._replace(items=np.where(chosen, others, own))

    def read(self, spec: BatchSpec) -> Any:
        return self._feed.reader.read(spec)

    def save(self, path: Path) -> None:
        """The step's batch, of all ranks together, unless it cannot be read or pickled."""
        try:
            torch.save(self.read(self.spec), path)
        except Exception:
            path.unlink(missing_ok=True)

    def preview(self, sample: int, folder: Path) -> Preview:
        """In words, and as images that are written to this folder."""
        place = int(np.argwhere(self._ids == sample)[0][0])
        lines, images = list(self._texts(sample)), list[str]()
        with suppress(Exception):  # that it cannot be read may be its very fault
            for keys, value in leaves(self.read(self.spec.part(place, place + 1))):
                value = value[0] if torch.is_tensor(value) and value.shape[:1] == (1,) else value
                name = "".join(f"[{key!r}]" for key in keys)
                lines.append(f"batch{name}: {described(value)[:_MOST_CHARACTERS]}")
                if (image := _image(value)) is not None:
                    images.append(f"sample-{sample}-{len(images)}.png")
                    (folder / images[-1]).write_bytes(image)
        return Preview(index=sample, images=images, text="\n".join(lines))

    def _texts(self, sample: int) -> Iterator[str]:
        """What the dataset holds of it as text, which the batch may have only as tokens."""
        with suppress(Exception):
            dataset = self._feed.reader.dataset(self.spec.epoch)
            raw = (
                self.spec.items[sample - self.spec.position] if self.is_stream else dataset[sample]
            )
            yield from (repr(v[:_MOST_CHARACTERS]) for _, v in leaves(raw) if isinstance(v, str))

    def _drawn(self, draw: int) -> Any:
        """A stand-in for each item, or None if the data has no such draw."""
        feed, step, items = self._feed, self.spec.step, self.spec.items
        if draw in COPIES:
            place = (len(items) - 1) * COPIES.index(draw) // (len(COPIES) - 1)
            copies = items[place : place + 1]
            return copies * len(items) if self.is_stream else copies.repeat(len(items), 0)
        if self.is_stream:  # the steps before went well
            other = step - 1 - draw if step > draw else step + 1 + draw
            spec = next(feed.specs(other, other + 1), None)
            return spec and list(islice(cycle(spec.items), len(items)))
        draw += feed.skips.redraws.get(step, 0) + 1
        skip = {"step": step, "steps": [[step, step + 1]], "draw": draw}
        with suppress(ValueError):  # the epoch has no others
            others = next(feed.skipping([skip]).specs(step, step + 1)).items
            others = others[~np.isin(others, items).reshape(len(others), -1).any(1)]
            return np.resize(others, items.shape) if len(others) else None
        return None


def _image(value: Any) -> bytes | None:
    """As a PNG in which NaN and infinity are red, if it has the shape of an image."""
    if not (torch.is_tensor(value) and (value.is_floating_point() or value.dtype is torch.uint8)):
        return None
    planes = value[None] if value.ndim == 2 else value
    planes = planes.movedim(-1, 0) if planes.ndim == 3 and planes.shape[-1] in (1, 3) else planes
    if planes.ndim != 3 or len(planes) not in (1, 3) or min(planes.shape[1:]) < _SMALLEST_IMAGE:
        return None
    planes = planes.float().expand(3, -1, -1)
    is_bad = ~planes.isfinite().all(0)
    good = planes[:, ~is_bad] if not is_bad.all() else torch.zeros(1)
    scaled = (planes - good.min()) / (good.max() - good.min()).clamp(min=1e-30)
    png = encoded("sample", torch.where(is_bad, torch.eye(3)[0, :, None, None], scaled))
    assert isinstance(png, bytes)
    return png
