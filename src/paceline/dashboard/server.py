"""Starting the dashboard: its socket, its token and its link."""

import asyncio
import os
import secrets
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import uvicorn

from paceline.dashboard.app import create_app
from paceline.dashboard.commands import Commands
from paceline.dashboard.guard import Address

PORT = 8642
_LAST_LOOK = 1.0  # seconds in which pages can still fetch what became of their commands


class _Server(uvicorn.Server):
    """Before it ends, it withdraws the commands that wait."""

    def __init__(self, config: uvicorn.Config, commands: Commands) -> None:
        super().__init__(config)
        self._commands = commands

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if await asyncio.to_thread(self._commands.close):
            await asyncio.sleep(_LAST_LOOK)
        await super().shutdown(sockets)


def serve(folder: str | os.PathLike[str], host: str = "127.0.0.1", port: int = PORT) -> None:
    """Print a link to the dashboard of a run or a folder of runs, and serve it until interrupted.

    Args:
        folder: A run folder, or a folder with runs up to five levels below it.
        host: The address to listen on. Traffic is not encrypted, so prefer an SSH tunnel to a
            public address.
        port: The port to listen on. Pass 0 to pick a free one.
    """
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a folder; give a run's folder, or one above it")
    address, token, commands = Address(host), secrets.token_urlsafe(24), Commands()
    config = uvicorn.Config(
        create_app(root, address, token, commands),
        log_level="warning",  # the access log would hold the token
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=1,
    )
    # All is loaded and the socket listens before the link is printed, so it works at once.
    config.load()
    with _listen(host, port) as listener, suppress(KeyboardInterrupt):
        print(f"Dashboard: {address.url(listener.getsockname()[1])}?token={token}", flush=True)
        if not address.is_loopback:
            print("Other machines can reach it, and its traffic is not encrypted.", flush=True)
        with _hangup_as_sigterm():
            _Server(config, commands).run([listener])


@contextmanager
def _hangup_as_sigterm() -> Iterator[None]:
    """So that a dropped SSH connection withdraws the waiting commands too."""
    hangup = getattr(signal, "SIGHUP", None)
    is_main = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        if hangup and is_main and signal.getsignal(hangup) is signal.SIG_DFL:
            signal.signal(hangup, lambda *_: signal.raise_signal(signal.SIGTERM))
            stack.callback(signal.signal, hangup, signal.SIG_DFL)
        yield


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port < 2**16:
        raise ValueError(f"port is {port}; it must be from 0 to 65535")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise OSError(
            f"cannot listen on {host}, port {port}: {error.strerror}; "
            "choose another, or port 0 for any that is free"
        ) from None
