"""Starting train.py as a new process would, but forked from one that has imported torch."""

import os
import random
import runpy
import sys
import traceback
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from paceline.rerun.debug import investigation
from paceline.rerun.debug.evidence import Original
from paceline.rerun.debug.wording import healthy_report
from paceline.store.scratch import protect_debugged_run
from support.processes import started


@dataclass(frozen=True)
class Forked:
    """In the place of `launch.Command`."""

    ranks: int = 1
    words: tuple[str, ...] = ("train.py",)
    typed: str = os.devnull  # the file that is its input

    def __call__(self, given, output):
        environment = given.environment() if given else {}
        place = os.getcwd(), os.path.abspath(output or "terminal.txt")
        with TemporaryDirectory() as meeting, ExitStack() as stack:
            children = [
                stack.enter_context(started(lambda r=r: self._run(r, meeting, environment, *place)))
                for r in range(self.ranks)
            ]
            return max(abs(child.exit_code()) for child in children)

    def train(self):
        """The run itself. Its exit status says whether it has failed."""
        return self(None, "output.txt")

    def debug(self, steps=None, run="run", ignore=()):
        original = Original(Path(run), ignore)
        if (task := investigation.task_for(original, steps)) is None:
            return healthy_report(original)
        command = ["python", *self.words]
        return investigation.investigate(original, task, self, command, is_asked=bool(steps))

    def stop_at(self, step):
        """As `debug --pdb`. What it prints goes to terminal.txt."""
        original = Original(Path("run"))
        task = investigation.task_for(original, range(step, step + 1))
        investigation.stop_in_debugger(original, task, self, 0)

    def training(self):
        """A block during which the run is live."""
        place = os.getcwd(), os.path.abspath("output.txt")
        return started(lambda: self._run(0, None, {}, *place))

    def _run(self, rank, meeting, environment, folder, output):
        os.chdir(folder)
        os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
        protect_debugged_run()  # as importing paceline does
        sys.stdout = sys.stderr = open(output, "a", buffering=1)  # noqa: SIM115
        sys.stdin, sys.argv = open(self.typed), list(self.words)  # noqa: SIM115
        sys.path.insert(0, os.path.dirname(os.path.abspath(self.words[0])))
        torch.default_generator.seed(), np.random.seed(), random.seed()
        if self.ranks > 1:
            address = f"file://{meeting}/ranks"
            torch.distributed.init_process_group("gloo", address, rank=rank, world_size=self.ranks)
        try:
            runpy.run_path(os.path.abspath(self.words[0]), run_name="__main__")
        except Exception:
            traceback.print_exc()
            os._exit(1)
