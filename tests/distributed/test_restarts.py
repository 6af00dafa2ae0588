"""torchrun listens on every interface, so only its store is used here, on loopback."""

import os
import socket
import time
from contextlib import ExitStack
from functools import partial

import torch
import torch.distributed as dist
from support.processes import started

from paceline import Plan, Run


def test_ranks_that_torchrun_starts_again_connect_and_resume(tmp_path):
    def attempt(port, late, rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        time.sleep(0.3 * (rank == late))  # the other would find the last attempt's address
        dist.init_process_group("gloo", rank=rank, world_size=2)
        with Run(tmp_path, Plan(torch.arange(12), batch_size=2), {}) as run:
            return [step.index for step in run.take(2)]

    port = (listener := socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    for number in range(3):
        with ExitStack() as stack:
            work = partial(attempt, store.port, number % 2)
            ranks = [stack.enter_context(started(partial(work, rank))) for rank in (0, 1)]
            assert [rank.result() for rank in ranks] == [[2 * number, 2 * number + 1]] * 2
