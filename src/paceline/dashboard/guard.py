"""Who may talk to the dashboard, and what its page may do in a browser."""

import secrets
import socket
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_HEADERS = {
    # Trusted types make the browser refuse any string as markup, whatever the page's code does.
    "Content-Security-Policy": (
        "default-src 'self'; object-src 'none'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class Address:
    """Where the dashboard listens, and so the names that a browser may know it by."""

    host: str

    @property
    def is_loopback(self) -> bool:
        number = _as_ip(self.host)
        return self.host == "localhost" if number is None else number.is_loopback

    @property
    def _is_everywhere(self) -> bool:
        return self.host in ("", "0.0.0.0", "::")

    def url(self, port: int) -> str:
        name = socket.gethostname() if self._is_everywhere else self.host
        return f"http://[{name}]:{port}/" if ":" in name else f"http://{name}:{port}/"

    def answers_to(self, header: str) -> bool:
        """Whether a Host header names this machine. Any port will do, as a tunnel changes it."""
        name, colon, port = header.lower().rpartition(":")
        name = (name if colon and port.isdigit() else header.lower()).strip("[]")
        if name in (*_LOOPBACK, self.host.lower()):
            return True
        # DNS rebinding needs a host name, so a Host that is an IP address is safe.
        return self._is_everywhere and (name == socket.gethostname().lower() or bool(_as_ip(name)))


def _as_ip(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None


class Guard:
    """Middleware that checks the Host, the Origin and the token of every request.

    The token stays in the link. A cookie would be sent to every other port of the same host too.
    """

    def __init__(self, app: ASGIApp, address: Address, token: str) -> None:
        self._app, self._address, self._token = app, address, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        respond = self._refusal(Request(scope)) or self._app
        await respond(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if not self._address.answers_to(host):
            return PlainTextResponse(f"This dashboard is not {host!r}; use the printed link.", 403)
        if origin not in (None, f"http://{host}", f"https://{host}"):
            return PlainTextResponse(f"Pages from {origin!r} may not use this dashboard.", 403)
        if request.scope["path"].startswith("/static/"):
            return None  # the package's own files, which say nothing of any run
        if not secrets.compare_digest(request.query_params.get("token", "").encode(), self._token):
            return PlainTextResponse(
                "The token is missing or out of date; open the link that `paceline ui` printed.",
                401,
            )
        return None
