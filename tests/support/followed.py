"""Whether a run's TensorBoard files and its mirror hold each of its rows once."""

import tempfile
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from paceline import Control
from paceline.followers.mirror.mirror import Mirror
from paceline.store.folder import Folder


def in_tensorboard(log_dir):
    """Every (step, name, value) in the files, including any that a reader would hide."""
    files = sorted(Path(log_dir).glob("*tfevents*"))
    events = (event for path in files for event in LegacyEventFileLoader(str(path)).Load())
    return [
        (event.step, each.tag, repr(each.simple_value))
        for event in events
        for each in event.summary.value
        if each.HasField("simple_value")
    ]


def check(path, log_dir=None, mirror=None):
    """For a run that has ended in good order."""
    rows = Control(path).metrics()
    if log_dir is not None:
        values = ((row["step"], name, row[name]) for row in rows for name in row.keys() - {"step"})
        expected = [(step, name, repr(float(np.float32(value)))) for step, name, value in values]
        assert sorted(in_tensorboard(log_dir)) == sorted(expected)
    if mirror is not None:
        with tempfile.TemporaryDirectory() as copy:
            Mirror(mirror, Folder(Path(copy))).restore(
                Folder(Path(path)).read_manifest()["plan"], None
            )
            assert repr(Control(copy).metrics()) == repr(rows)
