"""Small copies of the examples' data, and a way to run an example and crash it."""

import gzip
import importlib
import os
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from zipfile import ZipFile

import pytest
import torch

import paceline

ROOT = Path(__file__).parents[2]
DATA = Path(os.environ.get("PACELINE_DATA", ROOT.parent / "shared" / "data")).absolute()

sys.path.insert(0, str(ROOT / "examples"))  # as Python does for a script in that folder


def present(folder):
    if not folder.is_dir():
        pytest.skip(f"{folder} is missing; docs/examples.md says where to get the data")
    return folder


@pytest.fixture(scope="session")
def sst(tmp_path_factory):
    """The first 1,500 sentences of each split."""
    folder = tmp_path_factory.mktemp("sst")
    for path in present(DATA / "sst").glob("stsa.binary.*"):
        lines = path.read_bytes().splitlines(keepends=True)
        (folder / path.name).write_bytes(b"".join(lines[:1500]))
    return folder


@pytest.fixture(scope="session")
def plays():
    return present(DATA / "shakespeare")


@pytest.fixture(scope="session")
def fashion(tmp_path_factory):
    """The first 16,000 training images and 1,000 test images."""
    source = DATA / "fashion-mnist"
    if not source.is_dir():
        source = present(Path("/usr/share/datasets/fashion-mnist"))  # Debian's package
    folder = tmp_path_factory.mktemp("fashion")
    for prefix, count in [("train", 16_000), ("t10k", 1000)]:
        for kind, size in [("images-idx3", 16 + count * 28 * 28), ("labels-idx1", 8 + count)]:
            name = f"{prefix}-{kind}-ubyte.gz"
            with gzip.open(source / name) as whole:
                (folder / name).write_bytes(gzip.compress(whole.read(size), compresslevel=0))
    return folder


@pytest.fixture(scope="session")
def omniglot(tmp_path_factory):
    """The first six characters of each alphabet."""
    folder = tmp_path_factory.mktemp("omniglot")
    for path in present(DATA / "omniglot").glob("images_background_small?.zip"):
        with ZipFile(path) as whole, ZipFile(folder / path.name, "w") as part:
            for name in whole.namelist():
                if name.endswith(".png") and name.split("/")[2] <= "character06":
                    part.writestr(name, whole.read(name))
    return folder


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
        assert self.output.replace(str(self.folder), str(other.folder)) == other.output


@pytest.fixture(scope="session")
def example(tmp_path_factory):
    """Runs an example's `main` in this process. With `crash_at`, it crashes and is run again."""

    def run(name, *arguments, crash_at=None, folder=None):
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
            assert 0 < paceline.load(folder, {}) <= crash_at, "there is nothing to resume from"
        with redirect_stdout(StringIO()) as output:
            module.main(argv)
        return Outcome(folder, output.getvalue())

    return run
