"""Helpers that several test modules, and the processes that they start, share."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import torch

from paceline.data.collate import fields

TESTS = Path(__file__).parent.parent


def same(left, right):
    """Whether two nested values are equal in type and in every bit."""
    if type(left) is not type(right):
        return False
    if isinstance(left, torch.Tensor):
        return left.dtype == right.dtype and torch.equal(left, right)
    if isinstance(left, np.ndarray):
        return left.dtype == right.dtype and np.array_equal(left, right)
    ours, theirs = fields(left), fields(right)
    if ours is None:
        return left == right
    return ours.keys() == theirs.keys() and all(same(ours[key], theirs[key]) for key in ours)


def chance_of(counts, expected=None):
    """The p-value of Pearson's test. By default, every count is expected to be the same."""
    counts = np.asarray(counts, float)
    expected = counts.mean() if expected is None else np.asarray(expected)
    halves = (len(counts) - 1) / 2, ((counts - expected) ** 2 / expected).sum() / 2
    return torch.special.gammaincc(*torch.tensor(halves, dtype=torch.float64)).item()


def until(condition, seconds=120):
    """Wait for a condition, however busy the machine is, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


@contextmanager
def python(*arguments, before=(), **options):
    """A Python process in a process group of its own, which does not outlive the block."""
    env = {**os.environ, "PYTHONPATH": str(TESTS), "GLOO_SOCKET_IFNAME": "lo"}
    command = [*before, sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, start_new_session=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
                process.kill()


def output_of(*arguments, **options):
    with python(*arguments, **options) as process:
        out, errors = process.communicate()
    assert process.returncode == 0, errors
    return out


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def with_tmpfs(path, size):
    """A command prefix under which `path` is a real file system of this size, or None."""
    script = f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "-rm", "sh", "-c", script, str(path)]
    try:
        works = subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        works = False
    return prefix if works else None
