"""Made-up data for the examples, and a way to run an example and crash it."""

import importlib
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

import pytest
import torch
from support import made_up

import paceline

ROOT = Path(__file__).parents[2]

sys.path.insert(0, str(ROOT / "examples"))  # as Python does for a script in that folder


@pytest.fixture(scope="session")
def sst(tmp_path_factory):
    return made_up.sst(tmp_path_factory.mktemp("sst"))


@pytest.fixture(scope="session")
def plays(tmp_path_factory):
    return made_up.shakespeare(tmp_path_factory.mktemp("plays"))


@pytest.fixture(scope="session")
def fashion(tmp_path_factory):
    return made_up.fashion_mnist(tmp_path_factory.mktemp("fashion"))


@pytest.fixture(scope="session")
def omniglot(tmp_path_factory):
    return made_up.omniglot(tmp_path_factory.mktemp("omniglot"))


class Crash(Exception):
    """Ends an example in mid-step, where nothing is saved."""


@dataclass
class Outcome:
    """What an example left behind."""

    folder: Path
    output: str

    def printed(self, name):
        """The number in the line that starts with `name:`."""
        (line,) = [line for line in self.output.splitlines() if line.startswith(f"{name}:")]
        return float(line.partition(":")[2].split()[0])

    @property
    def rows(self):
        return paceline.Control(self.folder).metrics()

    @property
    def state(self):
        return torch.load(paceline.Control(self.folder).checkpoints()[0].path / "state.pt")

    def assert_equals(self, other):
        """Every bit of the weights, every logged value and all that was printed."""
        torch.testing.assert_close(self.state["model"], other.state["model"], rtol=0, atol=0)
        assert self.rows == other.rows
        assert self.output == other.output


@pytest.fixture(scope="session")
def example(tmp_path_factory):
    """Runs an example's `main` in this process. With `crash_at`, it crashes and is run again.

    Of an example with several runs, `first` names the folder of the one that trains first.
    """

    def run(name, *arguments, crash_at=None, folder=None, first=""):
        module = importlib.import_module(name)
        folder = folder or tmp_path_factory.mktemp(name)
        argv = [*map(str, arguments), "--dir", str(folder)]

        class CrashingRun(paceline.Run):
            def __iter__(self):
                for step in super().__iter__():
                    yield step
                    if step.index == crash_at:
                        raise Crash

        if crash_at is not None:
            with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
                patch.setattr(module, "Run", CrashingRun)
                module.main(argv)
            assert 0 < paceline.load(folder / first, {}) <= crash_at, (
                "there is nothing to resume from"
            )
        with redirect_stdout(StringIO()) as output:
            module.main(argv)
        return Outcome(folder / first, output.getvalue().replace(str(folder), "DIR"))

    return run
