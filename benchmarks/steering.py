"""How soon a live run answers."""

import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.timing import Table, Target, in_turns
from paceline import Control, Plan, Run

STEP = 0.01


def loop(path):
    with Run(path, Plan(range(10**9), batch_size=1), {}, progress=False) as run:
        for _ in run:
            run.log(knob=run.knob("knob", 0.0))
            time.sleep(STEP)


def measure(data):
    with tempfile.TemporaryDirectory() as path:
        process = multiprocessing.Process(target=loop, args=(path,), daemon=True)
        process.start()
        time.sleep(2)
        control = Control(path)

        def command():
            time.sleep(random.uniform(0, 0.1))
            start = time.perf_counter()
            control.set(knob=random.random())
            return time.perf_counter() - start

        table = Table(
            "A command from outside",
            "From `Control.set` to its answer, at random moments, with steps of 10 ms.",
            "ms",
            in_turns({"paceline": command}, 50, 1e3),
        )
        worst = max(table.samples["paceline"])
        table.targets.append(
            Target(
                "the slowest: within 100 ms and a step", f"{worst:.0f} ms", worst < 100 + STEP * 1e3
            )
        )
        control.pause()
        before = sum(psutil.Process(process.pid).cpu_times()[:2])
        time.sleep(5)
        busy = (sum(psutil.Process(process.pid).cpu_times()[:2]) - before) / 5
        table.targets.append(Target("a paused run: under 2% of a core", f"{busy:.1%}", busy < 0.02))
        yield table

        status = [Path(sys.executable).with_name("paceline"), "status", path]
        contenders = {
            "paceline": lambda: subprocess.check_output(status),
            "python -c pass": lambda: subprocess.check_output([sys.executable, "-c", "pass"]),
        }
        table = Table(
            "`paceline status`", "The whole process.", "ms", in_turns(contenders, 15, 1e3)
        )
        table.under(400)
        control.stop()
        process.join()
        yield table
