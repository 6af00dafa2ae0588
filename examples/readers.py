"""Readers for the examples' data. docs/examples.md says where to get each set, and who made it."""

import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import Literal
from zipfile import ZipFile

import numpy as np
import torch
from torch import Tensor


def fashion_mnist(folder: Path, split: Literal["train", "test"]) -> tuple[Tensor, Tensor]:
    """Images (n x 28 x 28, as bytes from 0 to 255) and their labels (0 to 9)."""
    prefix = {"train": "train", "test": "t10k"}[split]

    def read(name: str, header: int) -> Tensor:
        content = gzip.decompress(_file(folder, f"{prefix}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header)

    return read("images-idx3", 16).view(-1, 28, 28), read("labels-idx1", 8).long()


def omniglot(folder: Path, part: Literal["small1", "small2"]) -> dict[str, Tensor]:
    """Each alphabet's images (characters x 20 drawings x 28 x 28), with ink at 1 and paper at 0."""
    from PIL import Image  # here, so that the other examples need no Pillow

    alphabets: dict[str, list[Tensor]] = {}
    with ZipFile(_file(folder, f"images_background_{part}.zip")) as archive:
        for name in sorted(name for name in archive.namelist() if name.endswith(".png")):
            _, alphabet, _character, _drawing = name.split("/")
            with archive.open(name) as file:
                image = Image.open(file).convert("L").resize((28, 28), Image.Resampling.BOX)
            alphabets.setdefault(alphabet, []).append(1 - torch.tensor(np.array(image)) / 255)
    return {name: torch.stack(images).view(-1, 20, 28, 28) for name, images in alphabets.items()}


def sst(folder: Path, split: Literal["train", "dev", "test"]) -> Iterator[tuple[list[str], int]]:
    """Each sentence's words and its label (1 is positive), one line at a time and only once."""
    with _file(folder, f"stsa.binary.{split}").open(encoding="utf-8") as lines:
        for line in lines:
            label, *words = line.split()
            yield words, int(label)


def shakespeare(folder: Path) -> str:
    """The plays as one text, with an empty line between speeches."""
    return _file(folder, "input.txt").read_text(encoding="utf-8")


def _file(folder: Path, name: str) -> Path:
    path = Path(folder, name)
    if not path.is_file():
        raise SystemExit(f"There is no {name} in {folder}; docs/examples.md says where to get it.")
    return path
