"""The dashboard as an ASGI app."""

from pathlib import Path

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import FileResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from paceline.dashboard.catalog import Catalog
from paceline.dashboard.commands import Commands
from paceline.dashboard.guard import Address, Guard
from paceline.dashboard.replies import refusals
from paceline.dashboard.routes import Routes

_STATIC = Path(__file__).with_name("static")


def create_app(
    root: Path, address: Address, token: str, commands: Commands | None = None
) -> Starlette:
    """The dashboard for the runs in `root`, behind its guard."""
    return Starlette(
        routes=[
            Route("/", lambda request: FileResponse(_STATIC / "index.html")),
            *Routes(Catalog(root), commands or Commands()).listed(),
            Mount("/static", StaticFiles(directory=_STATIC)),
        ],
        middleware=[Middleware(Guard, address=address, token=token)],
        exception_handlers=refusals(),
    )
