"""Starting the dashboard: its socket, its token and its link."""

import os
import secrets
import socket
from contextlib import suppress
from pathlib import Path

import uvicorn

from paceline.dashboard.guard import Address
from paceline.dashboard.routes import create_app

PORT = 8642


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
    address, token = Address(host), secrets.token_urlsafe(24)
    config = uvicorn.Config(
        create_app(root, address, token),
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
        uvicorn.Server(config).run([listener])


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
