"""Two torchrun nodes, each in its own network namespace. One is killed in mid-epoch.

    sudo python scripts/two_nodes.py

The model has one weight for each sample, and an update adds exactly 1 to it. So the last weights
say how often each sample counted, through DDP, the checkpoint and the change of ranks. Linux only.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import paceline
from paceline import Control, Plan, Run

SAMPLES = 1797


def make_model():
    return torch.nn.Embedding.from_pretrained(torch.zeros(SAMPLES, 1).double(), freeze=False)


def train(path):
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(make_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    plan = Plan(torch.arange(SAMPLES), batch_size=13)
    with Run(path, plan, dict(model=model, optimizer=optimizer), checkpoint="10 steps") as run:
        for step in run:
            loss = -model(step.batch).mean() * len(plan.indices(step.index))
            (loss * step.weight).backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(ranks=dist.get_world_size())
            time.sleep(0.1)
    dist.destroy_process_group()


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def kill(node):
    """Everything on that node at once, as a loss of power would."""
    with suppress(psutil.NoSuchProcess):
        for process in [node, *node.children(recursive=True)]:
            process.kill()


def start_nodes(path, stack):
    spaces = [f"paceline-{os.getpid()}-{number}" for number in (1, 2)]
    for space in spaces:
        ip(f"netns add {space}")
        stack.callback(ip, f"netns delete {space}")
    ip(f"link add wire netns {spaces[0]} type veth peer name wire netns {spaces[1]}")
    nodes = []
    for number, space in enumerate(spaces, 1):
        ip(f"-n {space} address add 10.77.0.{number}/24 dev wire")
        ip(f"-n {space} link set wire up")
        ip(f"-n {space} link set lo up")
        conf = f"is_host={number == 1},last_call_timeout=15,keep_alive_interval=2"
        torchrun = (
            "-m torch.distributed.run --nnodes 1:2 --max-restarts 3 --rdzv-id job "
            f"--rdzv-backend c10d --rdzv-endpoint 10.77.0.1:29400 --rdzv-conf {conf} "
            f"--local-addr 10.77.0.{number}"
        )
        command = ["ip", "netns", "exec", space, sys.executable, *torchrun.split(), __file__, path]
        nodes.append(psutil.Popen(command, env={**os.environ, "GLOO_SOCKET_IFNAME": "wire"}))
        stack.callback(kill, nodes[-1])
    return nodes


def main():
    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "run")
        first, second = start_nodes(path, stack)
        deadline = time.monotonic() + 120
        while not (path / "status.json").exists() or Control(path).status().next_step < 55:
            if time.monotonic() > deadline:
                sys.exit("the job did not get going")
            time.sleep(0.1)
        kill(second)
        status = first.wait(300)
        model = make_model()
        paceline.load(path, {"model": model})
        once = int(((model.weight - 1).abs() < 1e-9).sum())
        ranks = [row["ranks"] for row in Control(path).metrics()]
    print(f"{ranks.count(2)} steps on two nodes, then {ranks.count(1)} on one")
    print(f"{once} of {SAMPLES} samples counted exactly once")
    sys.exit(status or once != SAMPLES or set(ranks) != {1, 2})


if __name__ == "__main__":
    train(sys.argv[1]) if "RANK" in os.environ else main()
