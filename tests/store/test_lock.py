"""A second machine is played by this process, under another hostname and with no flock between."""

import fcntl
import json
import os
import socket

import pytest
from support import until

from paceline.store import lock
from paceline.store.folder import Folder
from paceline.store.lock import Lock, holder


def unsupported(*_):
    raise OSError(524, "Unknown error 524")


@pytest.fixture(params=[lambda *_: None, unsupported], ids=["local flock", "no flock"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", request.param)
    monkeypatch.setattr(lock, "_HEARTBEAT", 0.02)
    return Folder(tmp_path)


def test_a_holder_on_another_machine_is_alive_however_long_its_step_takes(folder, monkeypatch):
    first = Lock(folder)
    monkeypatch.setattr(socket, "gethostname", lambda: "login")
    os.utime(folder.lock, (0, 0))
    until(lambda: holder(folder) == first.holder)
    with pytest.raises(RuntimeError, match=f"locked by process {os.getpid()}"):
        Lock(Folder(folder.path))
    first.release()
    assert holder(folder) is None


@pytest.mark.parametrize("touched", [0, 2**33], ids=["long ago", "by a clock that is ahead"])
def test_a_killed_holder_on_another_machine_gives_way(folder, monkeypatch, touched):
    monkeypatch.setattr(lock, "_STALE", 0.1)
    folder.lock.write_text(json.dumps({"pid": 1, "host": "gone", "token": "a"}))
    os.utime(folder.lock, (touched, touched))
    taken = Lock(folder)
    assert json.loads(folder.lock.read_text()) == taken.holder
    taken.release()


def test_a_holder_that_was_taken_for_dead_is_told_and_leaves_the_lock_alone(folder):
    first, second = Lock(folder), {"pid": 1, "host": "other", "token": "b"}
    first.check()
    folder.lock.write_text(json.dumps(second))
    with pytest.raises(RuntimeError, match="process 1 on other has taken over"):
        first.check()
    first.release()
    assert holder(folder) == second
