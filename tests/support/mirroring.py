"""A run with snapshots to mirror, and ways to look at the result."""

import psutil
import pytest

from paceline import Control
from paceline.checkpoint.saving import wait_for_saves
from paceline.followers import task
from paceline.followers.mirror import mirror, remote
from paceline.store import checkpoints, files
from paceline.store.folder import Folder
from support import until
from support.training import train


@pytest.fixture
def in_process(monkeypatch):
    """The mirror works between steps and never rests, so that a test can reach into it."""
    monkeypatch.setattr(remote, "_is_installed", lambda *_: False)
    monkeypatch.setattr(mirror, "_REST", 0)
    monkeypatch.setattr(task, "_FIRST_REST", 0)
    monkeypatch.setattr(files, "_REMOTE_WAITS", (0.01,))


def job(path, url, then=lambda run, step: None, **options):
    """12 steps, with a checkpoint after every second, and "best" after steps 3, 7 and 9."""

    def each(run, step):
        if step.index in (2, 6, 8):
            run.snapshot("best")
        then(run, step)

    return train(path, each, mirror=url, **{"checkpoint": "2 steps"} | options)


def saves(path):
    """Each checkpoint and snapshot, earlier ones too, as its name and step. All are verified."""
    found = [*checkpoints.listed(Folder(path)), *checkpoints.superseded(Folder(path))]
    return sorted((each.name or "", checkpoints.verify(each.path)["step"]) for each in found)


def wait_for(run, **wanted):
    """Until the status of the run's mirror has these values."""
    wait_for_saves(Folder(run.path))
    until(lambda: wanted.items() <= run._options.followers.status()["mirror"].items())


def helper_of(run):
    return psutil.Process(run._options.followers.status()["helper_pid"])


def reported(path):
    return Control(path).status().mirror
