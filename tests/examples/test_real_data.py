"""The examples also learn from the published files. These tests skip where those are missing."""

import gzip
import os
from pathlib import Path
from zipfile import ZipFile

import pytest
from support import TESTS

DATA = Path(os.environ.get("PACELINE_DATA", TESTS.parents[1] / "shared" / "data")).absolute()


def present(folder):
    if not folder.is_dir():
        pytest.skip(f"{folder} is missing; docs/examples.md says where to get the data")
    return folder


def test_the_mlp_learns_from_the_first_16000_images_of_fashion_mnist(example, tmp_path):
    source = DATA / "fashion-mnist"
    if not source.is_dir():
        source = present(Path("/usr/share/datasets/fashion-mnist"))  # Debian's package
    for prefix, count in [("train", 16_000), ("t10k", 1000)]:
        for kind, size in [("images-idx3", 16 + count * 28 * 28), ("labels-idx1", 8 + count)]:
            name = f"{prefix}-{kind}-ubyte.gz"
            with gzip.open(source / name) as file:
                (tmp_path / name).write_bytes(gzip.compress(file.read(size), compresslevel=0))
    outcome = example("fashion_mlp", tmp_path, "--epochs", 1)
    assert outcome.printed("test accuracy") > 0.7


def test_sentiment_is_learnt_from_the_first_1500_sentences_of_sst(example, tmp_path):
    for path in present(DATA / "sst").glob("stsa.binary.*"):
        lines = path.read_bytes().splitlines(keepends=True)
        (tmp_path / path.name).write_bytes(b"".join(lines[:1500]))
    assert example("sentiment", tmp_path, "--epochs", 2).printed("test accuracy") > 0.62


def test_the_loss_on_shakespeare_falls(example):
    outcome = example("shakespeare", present(DATA / "shakespeare"), "--steps", 48, "--width", 32)
    assert outcome.rows[0]["loss"] > 4
    assert outcome.printed("validation loss") < 3.2


def test_meta_training_helps_on_six_characters_of_each_omniglot_alphabet(example, tmp_path):
    for path in present(DATA / "omniglot").glob("images_background_small?.zip"):
        with ZipFile(path) as original, ZipFile(tmp_path / path.name, "w") as part:
            for name in original.namelist():
                if name.endswith(".png") and name.split("/")[2] <= "character06":
                    part.writestr(name, original.read(name))
    outcome = example("meta_continual", tmp_path, "--steps", 75, "--orders", 1)
    assert f"on {3 * 6} unseen characters" in outcome.output
    assert outcome.printed("meta-trained") > outcome.printed("untrained") + 0.1
