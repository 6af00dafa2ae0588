"""A user's folder to work in, and the command line as a function."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from paceline import Control
from paceline.cli.main import main
from paceline.config import schema
from paceline.config.files import load
from paceline.config.objects import plans
from support import TESTS

PROJECT = TESTS / "config/project"


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def mistakes(self):
        """What was reported, by key."""
        assert self.status == 2, self.err
        return dict(line.strip().split(": ", 1) for line in self.err.splitlines()[1:])


@dataclass
class Trained:
    folder: str

    @property
    def rows(self):
        return Control(self.folder).metrics()

    @property
    def state(self):
        path = Control(self.folder).checkpoints()[0].path / "state.pt"
        return torch.load(path, map_location="cpu")

    def column(self, name):
        return {row["step"]: row[name] for row in self.rows if name in row}

    def assert_equals(self, other):
        torch.testing.assert_close(self.state["model"], other.state["model"], rtol=0, atol=0)
        assert self.rows == other.rows


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The working directory holds job.yaml and my_code.py."""
    shutil.copytree(PROJECT, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("RANK", "WORLD_SIZE", "SLURM_PROCID"):
        monkeypatch.delenv(name, raising=False)
    yield tmp_path
    for name in ("my_code", "digits"):  # the second is the tutorial's, and also an example's
        sys.modules.pop(name, None)


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            status = 0
        except SystemExit as ending:
            status = ending.code
        return Result(status, *capsys.readouterr())

    return call


@pytest.fixture
def trained():
    """A run folder's contents."""
    return Trained


@pytest.fixture
def train(cli):
    """Trains job.yaml on the CPU, with these overrides."""

    def call(*overrides, folder="run", config="job.yaml"):
        result = cli("train", config, "--dir", folder, "run.device=cpu", *overrides)
        assert result.status == 0, result.err
        return Trained(folder)

    return call


@pytest.fixture
def planned():
    """The plans of job.yaml, with these overrides."""

    def call(*overrides):
        source = load(Path("job.yaml"), overrides)
        config = schema.read(source)
        source.mistakes.report()
        return plans.make(config, source.mistakes)

    return call
