"""What the page asks of the server. These routes are private to the page, and change with it."""

import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from paceline.dashboard.catalog import Catalog
from paceline.dashboard.commands import Command, Commands
from paceline.dashboard.curve import View
from paceline.dashboard.guard import Address, Guard
from paceline.dashboard.table import Table
from paceline.store.control import Control

_STATIC = Path(__file__).with_name("static")
_READS = ("runs", "scores", "run", "story", "curves", "shown", "value", "image", "csv", "commands")
_STATUS_CODES: dict[type[Exception], int] = {
    ValueError: 400,  # a malformed request, or a corrupt run
    PermissionError: 403,
    FileNotFoundError: 404,
    FileExistsError: 404,
    RuntimeError: 409,  # a command cannot be sent now
    OSError: 503,
}

_Place = Annotated[float, Field(ge=0, lt=2**53)]


class _Query(BaseModel):
    x: Literal["steps", "epochs", "samples", "time"] = "steps"
    first: _Place = 0
    last: _Place | None = None
    width: int = Field(default=1000, ge=1, le=8000)
    smooth: int = Field(default=1, ge=1, le=10**6)


class _Api:
    """Methods that are not async are run in threads, so a long read holds up no command."""

    def __init__(self, root: Path, commands: Commands) -> None:
        self._catalog, self._commands = Catalog(root), commands
        self._table = Table(self._catalog)

    def page(self, request: Request) -> Response:
        return FileResponse(_STATIC / "index.html")

    def runs(self, request: Request) -> Response:
        """It has no body if the page's `version` is still the newest."""
        overview = self._table.overview() | {"commands": self._commands.stamp()}
        version = str(zlib.crc32(to_json(overview)))
        if request.query_params.get("version") == version:
            return Response(status_code=204)
        return _json(overview | {"version": version})

    def scores(self, request: Request) -> Response:
        return _json(self._table.scores(request.query_params.get("metric", "")))

    def run(self, request: Request) -> Response:
        return _json(self._catalog.details(_name(request)) | {"commands": self._commands.stamp()})

    def story(self, request: Request) -> Response:
        run = self._catalog.open(_name(request))
        config = json.dumps(run.control.config() or None, indent=2, ensure_ascii=False)
        return _json(run.story() | {"config": None if config == "null" else config})

    def curves(self, request: Request) -> Response:
        """Of each `run`. One that cannot be read has an `error`, and hides no other."""
        query, found = _Query.model_validate(dict(request.query_params)), []
        if query.last is not None and query.last < query.first:
            raise ValueError(f"the range {query.first:g} to {query.last:g} ends before it starts")
        zoom = None if query.last is None else (query.first, query.last)
        view = View(0, 0, query.width, query.smooth)
        for name in request.query_params.getlist("run"):
            try:
                found.append(self._catalog.open(name).curves(query.x, zoom, view))
            except (OSError, ValueError) as error:
                found.append({"error": str(error)})
            self._catalog.trim()
        return _json(found)

    def shown(self, request: Request) -> Response:
        """The steps at which each name was shown."""
        shown = self._catalog.open(_name(request)).shown()
        return _json([{"name": name, "steps": list(own)} for name, own in shown.items()])

    def value(self, request: Request) -> Response:
        name, step = (request.query_params.get(key, "") for key in ("name", "step"))
        if not (found := self._catalog.open(_name(request)).shown().get(name, {}).get(int(step))):
            raise FileNotFoundError(f"{name!r} was not shown at step {step}")
        return _json(found)

    def image(self, request: Request) -> Response:
        path = self._catalog.image(_name(request), request.query_params.get("file", ""))
        return FileResponse(path, media_type="image/png")

    def csv(self, request: Request) -> Response:
        control = self._catalog.open(_name(request)).control
        control.status()  # a corrupt run is refused before the download starts
        file_name = quote(f"{control.path.name}.csv", safe="")
        headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{file_name}"}
        return StreamingResponse(_exported(control), media_type="text/csv", headers=headers)

    def commands(self, request: Request) -> Response:
        return _json({"stamp": self._commands.stamp(), "list": self._commands.listed()})

    async def command(self, request: Request) -> Response:
        """It gives the command's `id`, or the step of a snapshot that it `would_replace`."""
        command = Command.model_validate_json(await request.body())
        return _json(await run_in_threadpool(self._send, _name(request), command))

    def cancel(self, request: Request) -> Response:
        self._commands.cancel(int(request.query_params.get("id", "")))
        return Response(status_code=204)

    def _send(self, name: str, command: Command) -> dict[str, int]:
        run = self._catalog.open(name)
        if command.command == "snapshot" and command.name and not command.replace:
            for saved in run.control.checkpoints():
                if saved.name == command.name:
                    return {"would_replace": saved.step}
        return {"id": self._commands.send(name, run, command)}


def create_app(root: Path, address: Address, token: str, commands: Commands) -> Starlette:
    """The dashboard for the runs in `root`, behind its guard."""
    api = _Api(root, commands)
    return Starlette(
        routes=[
            Route("/", api.page),
            *(Route(f"/api/{name}", getattr(api, name)) for name in _READS),
            Route("/api/command", api.command, methods=["POST"]),
            Route("/api/cancel", api.cancel, methods=["POST"]),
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
    return lambda request, error: PlainTextResponse(_plainly(error), code)


def _plainly(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    fault = error.errors()[0]
    place = ".".join(map(str, fault["loc"])) or "the request"
    return f"{place} is {fault['input']!r}; {fault['msg'].replace('Input', 'it', 1)}"


def _exported(control: Control) -> Iterator[str]:
    with TemporaryFile("w+", encoding="utf-8", newline="") as file:
        control.export(file)
        file.seek(0)
        while block := file.read(2**20):
            yield block
