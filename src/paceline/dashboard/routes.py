"""What the page asks of the server. These routes are private to the page, and change with it."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import BaseModel, Field
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from paceline.dashboard.catalog import Catalog
from paceline.dashboard.curve import View
from paceline.dashboard.guard import Address, Guard
from paceline.dashboard.history import History
from paceline.store.control import Control

_STATIC = Path(__file__).with_name("static")
_HISTORIES = 32  # runs whose metrics stay in memory
_STATUS_CODES: dict[type[Exception], int] = {
    ValueError: 400,  # a malformed request, a refused command or a corrupt run
    PermissionError: 403,
    FileNotFoundError: 404,
    FileExistsError: 404,
    RuntimeError: 409,  # no process is there to take the command
    TimeoutError: 504,
}

_Step = Annotated[int, Field(ge=0, lt=2**53)]


class _Query(BaseModel):
    first: _Step = 0
    last: _Step
    width: int = Field(default=1000, ge=1, le=8000)
    smooth: int = Field(default=1, ge=1, le=10**6)


class _Command(BaseModel):
    command: Literal["pause", "resume", "stop", "snapshot", "set"]
    name: str | None = None  # of a snapshot
    values: dict[str, Any] = {}  # to set

    def send(self, control: Control) -> int:
        if self.command == "set":
            return control.set(**self.values)
        if self.command == "snapshot":
            return control.snapshot(self.name)
        plain = {"pause": control.pause, "resume": control.resume, "stop": control.stop}
        return plain[self.command]()


class _Api:
    """Methods that are not async are run in threads, so a long read holds up no command."""

    def __init__(self, root: Path) -> None:
        self._catalog = Catalog(root)
        self._history = lru_cache(_HISTORIES)(lambda path: History(Control(path)))

    def page(self, request: Request) -> Response:
        return FileResponse(_STATIC / "index.html")

    def runs(self, request: Request) -> Response:
        return _json(self._catalog.overview())

    def run(self, request: Request) -> Response:
        return _json(self._catalog.details(_name(request)))

    def curves(self, request: Request) -> Response:
        view = View(**_Query.model_validate(dict(request.query_params)).model_dump())
        curves = self._history(self._catalog.open(_name(request)).path).curves()
        return _json([{"name": name, **curve.drawn(view)} for name, curve in curves.items()])

    def csv(self, request: Request) -> Response:
        control = self._catalog.open(_name(request))
        control.status()  # a corrupt run is refused before the download starts
        file_name = quote(f"{control.path.name}.csv", safe="")
        headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{file_name}"}
        return StreamingResponse(_exported(control), media_type="text/csv", headers=headers)

    async def command(self, request: Request) -> Response:
        command = _Command.model_validate_json(await request.body())
        control = self._catalog.open(_name(request))
        return _json({"step": await run_in_threadpool(command.send, control)})


def create_app(root: Path, address: Address, token: str) -> Starlette:
    """The dashboard for the runs in `root`, behind its guard."""
    api = _Api(root)
    return Starlette(
        routes=[
            Route("/", api.page),
            Route("/api/runs", api.runs),
            Route("/api/run", api.run),
            Route("/api/curves", api.curves),
            Route("/api/csv", api.csv),
            Route("/api/command", api.command, methods=["POST"]),
            Mount("/static", StaticFiles(directory=_STATIC)),
        ],
        middleware=[Middleware(Guard, address=address, token=token)],
        exception_handlers={kind: _refuse(code) for kind, code in _STATUS_CODES.items()},
    )


def _name(request: Request) -> str:
    return request.query_params.get("run", ".")


def _json(value: Any) -> Response:
    """JSON has no NaN or Infinity, so they travel as strings, which JavaScript can read."""
    return Response(to_json(value, inf_nan_mode="strings"), media_type="application/json")


def _refuse(code: int) -> Callable[[Request, Exception], Response]:
    return lambda request, error: PlainTextResponse(str(error), code)


def _exported(control: Control) -> Iterator[str]:
    with TemporaryFile("w+", encoding="utf-8", newline="") as file:
        control.export(file)
        file.seek(0)
        while block := file.read(2**20):
            yield block
