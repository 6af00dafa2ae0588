"""A run with snapshots to mirror, and ways to look at the result."""

import time

import pytest

from paceline import Control
from paceline.checkpoint.saver import wait_for_saves
from paceline.followers.mirror import background
from paceline.store import checkpoints
from paceline.store.folder import Folder
from support.training import train


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(background, "_REST", 0.005)
    monkeypatch.setattr(background, "_LONGEST_REST", 0.02)
    monkeypatch.setattr(background, "_START_WAITS", (0.0,))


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
    while not wanted.items() <= (status := run._writer.mirror.status()).items():
        time.sleep(0.005)
    return status


def reported(path):
    return Control(path).status().mirror
