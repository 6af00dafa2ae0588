"""Kill steered runs 2,000 times at random moments, and compare each with its replay.

    python scripts/soak.py [--kills 2000] [--seed 0]

The model has dropout and batch norm, under AdamW and a stretched OneCycleLR, and the data is
augmented by all three global generators. Runs have 1, 2 or 3 ranks, and each restart has another
number of workers. Commands set, snapshot, pause, replan, skip and rewind, while a run is live and
while it is down. Every other run has TensorBoard and a mirror, whose helper process is killed too,
and which must end with each row once. Every run is forked from this process, which has imported
torch once. Linux only.
"""

import argparse
import json
import multiprocessing
import os
import random
import runpy
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # the first optimizer would import it, in every restart
import torch.distributed as dist
from torch import nn

import paceline
from paceline import Control, Plan, Run, fit
from paceline.integrations.tensorboard import TensorBoardSink
from paceline.store.branch import replay

SAMPLES = 600
KILLS_PER_RUN = 112
check_followers = runpy.run_path(str(Path(__file__).parents[1] / "tests/support/followed.py"))[
    "check"
]


def augment(sample):
    x, y = sample
    return x * np.random.uniform(0.8, 1.2) + random.random() * torch.randn(x.shape), y


def make_model():
    torch.manual_seed(0)
    hidden = [nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.2)]
    return nn.Sequential(*hidden, nn.Linear(128, 10))


def followers_of(path):
    """Where a run's TensorBoard files and its mirror are, if it has any."""
    return (f"{path}-board", f"{path}-mirror") if path.name.startswith("followed") else None


def train(path, workers, rank=0, ranks=1, meeting=None):
    sys.stderr = open(path.with_suffix(f".{rank}.log"), "w", buffering=1)  # noqa: SIM115
    model = make_model()
    x = torch.randn(SAMPLES, 64)
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=ranks)
        model = nn.parallel.DistributedDataParallel(model)
    data = (x, x[:, :10].argmax(1))
    plan = Plan(data, batch_size=[12, 24, 30], epochs=8, transform=augment, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=plan.total_steps)
    state = dict(model=model, optimizer=optimizer, scheduler=scheduler)
    options = dict(checkpoint="3.5 steps", workers=workers, progress=False)
    if followers := followers_of(path):
        options |= dict(sinks=[TensorBoardSink(followers[0])], mirror=followers[1])
    with Run(path, plan, state, **options) as run:
        fit(
            run,
            lambda batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
            validation=Plan(data, batch_size=300),
            validate="3/epoch",
            rules=[paceline.KeepBest("val_loss")],
        )


def steer(path, chance):
    """Send one command, whose sender may be left without an answer."""
    control = Control(path, timeout=0.2)
    step = control.status().next_step
    commands = [
        lambda: control.set(lr_scale=chance.uniform(0.5, 1.5)),
        lambda: control.snapshot(chance.choice([None, "mine"])),
        lambda: control.pause() + control.resume(),
        lambda: control.replan(batch_size=chance.choice([12, 18, 24, 36])),
        lambda: control.replan(sampler=paceline.Weighted(np.arange(SAMPLES) + step)),
        lambda: control.replan(epochs=chance.randint(7, 10)),
        lambda: control.skip(steps=[step + chance.randint(-3, 9)], samples=[step % SAMPLES]),
        lambda: control.rewind(max(step - chance.randint(0, 5), 0)),
    ]
    chance.choice(commands)()


def kill_helper(path, processes, chance):
    """At a random moment of its work. Say whether there was one to kill."""
    if wait([process.sentinel for process in processes], chance.uniform(0, 0.8)):
        return False
    with suppress(OSError, KeyError, TypeError):
        pid = json.loads((path / "status.json").read_text())["helper_pid"]
        if f"PPid:\t{processes[0].pid}\n" in Path(f"/proc/{pid}/status").read_text():
            os.kill(pid, signal.SIGKILL)
            return True
    return False


def attempt(path, workers, ranks, chance=None, seen=None):
    """Train in new processes. With a `chance`, steer and kill them. Say whether that ended them."""
    meeting = path.with_suffix(f".{os.urandom(4).hex()}")
    forked = multiprocessing.get_context("fork").Process
    processes = [
        forked(target=train, args=(path, workers, n, ranks, meeting)) for n in range(ranks)
    ]
    for process in processes:
        process.start()
    sentinels = [process.sentinel for process in processes]
    if chance is not None:
        # A kill is timed from the start, from when the run is live, or from when it saves.
        moment = chance.choice(["start", "live", "live", "saving", "saving"])
        while moment != "start" and not (wait(sentinels, 0.01) or is_live(path, processes[0].pid)):
            pass
        if followers_of(path) and moment != "start" and chance.random() < 0.3:
            seen["kills of the helper process"] += kill_helper(path, processes, chance)
        if chance.random() < 0.5:
            with suppress(ValueError, RuntimeError, OSError):
                steer(path, chance)
                seen["commands carried out"] += 1
        deadline = time.monotonic() + 2 * (moment == "saving")  # it may be left paused
        while time.monotonic() < deadline and not (wait(sentinels, 0.002) or is_saving(path)):
            pass
        if not wait(sentinels, chance.uniform(0, 0.02 if moment == "saving" else 0.2)):
            chance.shuffle(processes)
            for process in processes:
                process.kill()
                time.sleep(chance.choice([0, 0.005]))  # the others may see it die
    for process in processes:
        process.join()
    codes = [process.exitcode for process in processes]
    if max(codes) > 0 <= min(codes):
        sys.exit("\n".join(log.read_text() for log in path.parent.glob(f"{path.name}.*.log")))
    return min(codes) < 0


def is_live(path, pid):
    with suppress(FileNotFoundError):
        return Control(path).status().pid == pid
    return False


def is_saving(path):
    return any(path.glob("*/.partial-*"))


def outcome(path):
    """The bytes of the last weights, the best weights and the metrics."""
    found = [(path / name).read_bytes() for name in ("metrics.jsonl", "metrics.csv")]
    for at in (None, "best"):
        model = make_model()
        paceline.load(path, {"model": model}, at=at)
        found += [tensor.numpy().tobytes() for tensor in model.state_dict().values()]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    chance, seen, workers = random.Random(arguments.seed), Counter(), 0
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    while seen["kills"] < arguments.kills:
        path = folder / f"{'run' if seen['runs'] % 2 else 'followed'}-{seen['runs']}"
        ranks = 1 + seen["runs"] % 3
        last = min(seen["kills"] + KILLS_PER_RUN, arguments.kills)
        while True:
            workers = chance.choice([n for n in range(3) if n != workers])
            if not attempt(path, workers, ranks, chance if seen["kills"] < last else None, seen):
                break
            seen.update(["kills", f"kills on {ranks} ranks"])
            seen["kills in mid-save"] += is_saving(path)
            if chance.random() < 0.1:
                with suppress(ValueError, RuntimeError, OSError):
                    steer(path, chance)
                    seen["commands while down"] += 1
        if followers := followers_of(path):
            check_followers(path, *followers)
        replay(path, again := path.with_name(f"replay-{seen['runs']}"))
        attempt(again, 0, ranks)
        seen["runs"] += 1
        seen["runs that differ"] += outcome(path) != outcome(again)
        print(", ".join(f"{name}: {count}" for name, count in sorted(seen.items())), flush=True)
    if seen["runs that differ"]:
        sys.exit(f"the runs are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
