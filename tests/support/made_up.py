"""Small seeded data sets in the file formats that the examples read, each with something to learn.

Every function fills the folder that it is given, and returns it.
"""

import gzip
import random
import string
import struct
from zipfile import ZipFile

import numpy as np
from PIL import Image, ImageDraw


def fashion_mnist(folder):
    """Gzipped IDX files. Each class is a pattern of 4 x 4 blocks, some flipped at random."""
    rng = np.random.default_rng(0)
    patterns = rng.random((10, 7, 7)) < 0.4
    for prefix, count in [("train", 16_000), ("t10k", 1000)]:
        labels = rng.integers(10, size=count, dtype=np.uint8)
        # The flips make classes overlap. Without that, continual learning would hardly forget.
        blocks = patterns[labels] ^ (rng.random((count, 7, 7)) < 0.2)
        images = 160 * blocks.astype(np.uint8).repeat(4, 1).repeat(4, 2)
        for kind, array in [("images", images), ("labels", labels)]:
            header = struct.pack(f">HBB{array.ndim}I", 0, 0x08, array.ndim, *array.shape)
            content = gzip.compress(header + array.tobytes(), compresslevel=0)
            (folder / f"{prefix}-{kind}-idx{array.ndim}-ubyte.gz").write_bytes(content)
    return folder


def omniglot(folder):
    """Zipped one-bit PNGs, six characters to an alphabet. As in Omniglot, both parts hold Greek."""
    parts = {"small1": ["Early_Aramaic", "Greek", "Known"], "small2": ["Greek", "New", "Newer"]}
    for part, alphabets in parts.items():
        root = f"images_background_{part}"
        with ZipFile(folder / f"{root}.zip", "w") as archive:
            archive.mkdir(root)
            for alphabet in alphabets:
                for character in range(1, 7):
                    path = f"{root}/{alphabet}/character{character:02}"
                    for number, image in enumerate(_drawings(f"{alphabet} {character}"), 1):
                        with archive.open(f"{path}/{character:04}_{number:02}.png", "w") as file:
                            image.save(file, "PNG")
    return folder


def _drawings(seed):
    """Twenty shaky copies of one zigzag, in black on white."""
    rng = random.Random(seed)
    corners = [(rng.uniform(15, 90), rng.uniform(15, 90)) for _ in range(5)]
    for _ in range(20):
        image = Image.new("1", (105, 105), 1)
        shaken = [(rng.gauss(x, 4), rng.gauss(y, 4)) for x, y in corners]
        ImageDraw.Draw(image).line(shaken, fill=0, width=3)
        yield image


def sst(folder):
    """Lines of a label and a sentence. Each label has words of its own among the neutral ones."""
    rng = random.Random(0)
    neutral, by_label = _words(rng, 300), [_words(rng, 60), _words(rng, 60)]
    for split, count in [("train", 600), ("dev", 200), ("test", 200)]:
        lines = []
        for label in rng.choices([0, 1], k=count):
            words = rng.choices(neutral, k=rng.randint(2, 20)) + rng.choices(by_label[label], k=2)
            rng.shuffle(words)
            lines.append(f"{label} {' '.join(words)} .\n")
        (folder / f"stsa.binary.{split}").write_text("".join(lines), encoding="utf-8")
    return folder


def shakespeare(folder):
    """Speeches of unequal length, each under its speaker's name, from a small vocabulary."""
    rng = random.Random(0)
    speakers, vocabulary = [name.upper() for name in _words(rng, 12)], _words(rng, 20)

    def line():
        return " ".join(rng.choices(vocabulary, k=rng.randint(2, 8))) + rng.choice(",.;!?")

    speeches = [
        "\n".join([f"{rng.choice(speakers)}:", *(line() for _ in range(rng.randint(1, 5)))])
        for _ in range(400)
    ]
    (folder / "input.txt").write_text("\n\n".join(speeches) + "\n", encoding="utf-8")
    return folder


def _words(rng, count):
    return ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(4, 8))) for _ in range(count)]
