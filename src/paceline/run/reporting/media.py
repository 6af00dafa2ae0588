"""What `run.show` is given, as text or as the bytes of a PNG."""

import math
from io import BytesIO
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

_MOST_CHARACTERS = 10**6
_MOST_VALUES = 2**26
_CHANNELS = (1, 3, 4)


def encoded(name: str, value: Any) -> str | bytes:
    """It is done at once, for the loop may go on to change the value."""
    if name == "step":
        raise ValueError("every step has its own 'step'; show this under another name")
    if isinstance(value, list | tuple) and value and all(isinstance(v, str) for v in value):
        value = "\n".join(value)
    if isinstance(value, str):
        if len(value) > _MOST_CHARACTERS:
            raise ValueError(f"{name!r} has {len(value):,} characters; show at most a million")
        return value.encode(errors="replace").decode()  # half a token may not be valid Unicode
    from PIL import Image

    file = BytesIO()
    if hasattr(value, "savefig"):
        value.savefig(file, format="png")
    elif isinstance(value, Image.Image):
        value.convert("RGBA" if value.has_transparency_data else "RGB").save(file, "png")
    elif isinstance(value, torch.Tensor | np.ndarray):
        Image.fromarray(_pixels(name, value)).save(file, "png")
    else:
        raise TypeError(
            f"{name!r} is a {type(value).__name__}; show takes text, or an image as a tensor, an "
            "array, a PIL image or a matplotlib figure, and numbers go to run.log"
        )
    return file.getvalue()


def _pixels(name: str, value: Any) -> Any:
    """Bytes as (height, width) or (height, width, channels)."""
    if math.prod(value.shape) > _MOST_VALUES:
        raise ValueError(f"{name!r} has the shape {tuple(value.shape)}; show at most 2^26 values")
    images = _as_bytes(_as_batch(name, value))
    if len(images) > 1:
        columns = math.ceil(math.sqrt(len(images)))
        images = pad(images, (1, 1, 1, 1, 0, 0, 0, -len(images) % columns))
        rows = [torch.cat(list(row), 2) for row in images.reshape(-1, columns, *images.shape[1:])]
        images = torch.cat(rows, 1)[None]
    return images[0].permute(1, 2, 0).squeeze(2).contiguous().numpy()


def _as_batch(name: str, value: Any) -> torch.Tensor:
    """As (images, channels, height, width). Where both could be meant, NumPy has channels last."""
    is_array = isinstance(value, np.ndarray)
    images = torch.from_numpy(value.copy()) if is_array else value.detach().cpu()
    if images.ndim in (2, 3, 4) and images.numel():
        images = images.reshape(*[1] * (4 - images.ndim), *images.shape)
        first, last = images.shape[1] in _CHANNELS, value.ndim > 2 and value.shape[-1] in _CHANNELS
        if last and (is_array or not first):
            return images.permute(0, 3, 1, 2)
        if first:
            return images
        if value.ndim == 3:  # several grey images
            return images.transpose(0, 1)
    raise ValueError(
        f"{name!r} has the shape {tuple(value.shape)}; an image is (height, width), or has 1, 3 or "
        "4 channels before or after those, and a batch has one more dimension in front"
    )


def _as_bytes(images: torch.Tensor) -> torch.Tensor:
    """From 0 to 1 is black to white. Any other range is stretched, as after normalization."""
    if images.dtype == torch.uint8:
        return images
    images = images.float()
    finite = images[images.isfinite()]
    low, high = (each.item() for each in finite.aminmax()) if finite.numel() else (0, 1)
    if low < -1e-3 or high > 1 + 1e-3:
        images = (images - low) / (high - low or 1)
    return (images.nan_to_num(0).clamp(0, 1) * 255).round().byte()
