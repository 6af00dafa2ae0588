import shlex

import pytest
import torch
from support.planted import SIZE, Fault
from support.reruns import Forked

from paceline import Control


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """A file of made-up images and their labels."""
    path, generator = tmp_path_factory.mktemp("data") / "images.pt", torch.Generator()
    generator.manual_seed(0)
    pixels = torch.rand(SIZE, 1, 28, 28, generator=generator)
    torch.save((pixels, torch.randint(10, (SIZE,), generator=generator)), path)
    return path


@pytest.fixture
def planted(images):
    """Writes train.py, the CNN's script with this code before its Run, and trains."""
    return lambda code="": Fault(code, None).plant(images)


@pytest.fixture
def followed(cli):
    """Types the commands that a report advises, and gives the losses that the run then has."""

    def call(commands):
        for program, *words in map(shlex.split, commands):
            status = cli(*words).status if program == "paceline" else Forked().train()
            assert status == 0, (words, open("output.txt").read())  # noqa: SIM115
        return torch.tensor([row["loss"] for row in Control("run").metrics()])

    return call
