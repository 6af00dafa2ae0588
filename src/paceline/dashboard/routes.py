"""The dashboard as an ASGI app."""

from pathlib import Path

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import FileResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from paceline.dashboard.api import Api
from paceline.dashboard.catalog import Catalog
from paceline.dashboard.commands import Commands
from paceline.dashboard.guard import Address, Guard
from paceline.dashboard.page import Page
from paceline.dashboard.replies import refusals

_STATIC = Path(__file__).with_name("static")


def create_app(
    root: Path, address: Address, token: str, commands: Commands | None = None
) -> Starlette:
    """The dashboard for the runs in `root`, behind its guard."""
    catalog, commands = Catalog(root), commands or Commands()
    return Starlette(
        routes=[
            Route("/", lambda request: FileResponse(_STATIC / "index.html")),
            *Page(catalog, commands).routes(),
            *Api(catalog, commands).routes(),
            Mount("/static", StaticFiles(directory=_STATIC)),
        ],
        middleware=[Middleware(Guard, address=address, token=token)],
        exception_handlers=refusals(),
    )
