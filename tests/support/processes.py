"""Real processes and ranks that start quickly, from a server that has imported torch once."""

import gc
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Client, Listener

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
        "torchmetrics",
        "paceline.fit_loop",
        "paceline.integrations.transformers",
    ]
)


def _call(pickled, answer):
    gc.freeze()  # or a collection would copy every page that it shares with the server
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    try:
        result = pickle.loads(pickled)()
    except Exception:
        answer.send_bytes(pickle.dumps((None, traceback.format_exc())))
        os._exit(1)
    answer.send_bytes(pickle.dumps((result, None)))


def _pickled(function):
    for name, module in list(sys.modules.items()):
        if name.rpartition(".")[2].startswith("test_") and "site-packages" not in str(module):
            cloudpickle.register_pickle_by_value(module)
    return cloudpickle.dumps(function)


class Child:
    def __init__(self, function):
        self._answer, theirs = _CONTEXT.Pipe(duplex=False)
        self.process = _CONTEXT.Process(target=_call, args=(_pickled(function), theirs))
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


def _serve(address, rank):
    with Client(address) as connection, suppress(EOFError):
        connection.send(rank)
        while True:
            function = pickle.loads(connection.recv_bytes())
            try:
                outcome = function(rank), None
            except BaseException:  # pytest's failures are no Exception
                outcome = None, traceback.format_exc()
            connection.send_bytes(pickle.dumps(outcome))
            if outcome[1]:
                os._exit(1)  # or the others would wait for it


class SharedRanks:
    """Like `on_ranks`, but one launch serves many calls. After a failure, it launches again."""

    def __init__(self, size):
        self.size, self._stack, self._connections = size, ExitStack(), {}

    def __call__(self, function):
        if not self._connections:
            listener = self._stack.enter_context(Listener(family="AF_UNIX", backlog=self.size))
            self._stack.enter_context(started_ranks(self.size, partial(_serve, listener.address)))
            accepted = [self._stack.enter_context(listener.accept()) for _ in range(self.size)]
            self._connections = {connection.recv(): connection for connection in accepted}
        try:
            for connection in self._connections.values():
                connection.send_bytes(_pickled(function))
            outcomes = [pickle.loads(self._connections[r].recv_bytes()) for r in range(self.size)]
            assert not any(o[1] for o in outcomes), "\n".join(str(o[1]) for o in outcomes)
        except BaseException:
            self.close()
            raise
        return [result for result, _ in outcomes]

    def close(self):
        self._stack.close()
        self._connections = {}
