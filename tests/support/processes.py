"""Real processes and ranks that start quickly, from a server that has imported torch once."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from contextlib import ExitStack, contextmanager, suppress

import cloudpickle
import psutil
import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "psutil",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.checkpoint",
        "paceline.fit_loop",
    ]
)


def _call(pickled, answer):
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    try:
        result = pickle.loads(pickled)()
    except Exception:
        answer.send_bytes(pickle.dumps((None, traceback.format_exc())))
        os._exit(1)
    answer.send_bytes(pickle.dumps((result, None)))


class Child:
    def __init__(self, function):
        self._answer, theirs = _CONTEXT.Pipe(duplex=False)
        for name, module in list(sys.modules.items()):
            if name.rpartition(".")[2].startswith("test_") and "site-packages" not in str(module):
                cloudpickle.register_pickle_by_value(module)
        self.process = _CONTEXT.Process(target=_call, args=(cloudpickle.dumps(function), theirs))
        self.process.start()
        self.pid = self.process.pid
        theirs.close()

    def outcome(self):
        """(result, traceback), or (None, None) if it ended without either."""
        try:
            return pickle.loads(self._answer.recv_bytes())
        except EOFError:
            return None, None

    def result(self):
        result, failure = self.outcome()
        assert self.exit_code() == 0, failure
        return result

    def exit_code(self):
        self.process.join()
        return self.process.exitcode


@contextmanager
def started(function):
    """`function()` in a process, and a process group, of its own that ends with the block."""
    child = Child(function)
    try:
        yield child
    finally:
        if child.process.is_alive():
            with suppress(psutil.NoSuchProcess):
                for worker in psutil.Process(child.pid).children():
                    worker.kill()
            child.process.kill()
        child.process.join()


@contextmanager
def started_ranks(size, function, backend="gloo"):
    """`function(rank)` on real ranks, which meet through a file and talk over loopback."""

    def join(rank, meeting):
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        dist.init_process_group(backend, f"file://{meeting}", rank=rank, world_size=size)
        result = function(rank)
        dist.destroy_process_group()
        return result

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        yield [
            stack.enter_context(started(lambda rank=rank: join(rank, f"{folder}/meeting")))
            for rank in range(size)
        ]


def on_ranks(size, function, **options):
    with started_ranks(size, function, **options) as ranks:
        outcomes = [rank.outcome() for rank in ranks]
        assert not any(rank.exit_code() for rank in ranks), "\n".join(str(o[1]) for o in outcomes)
    return [result for result, _ in outcomes]
