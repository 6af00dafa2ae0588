"""The routes under /page. They are private to the page, and change with it."""

import zlib
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from paceline.dashboard.catalog import Catalog
from paceline.dashboard.commands import Command, Commands
from paceline.dashboard.curve import View
from paceline.dashboard.replies import as_json, name_in
from paceline.dashboard.table import Table
from paceline.dashboard.texts import config_text
from paceline.store.configs import flat

_Count = Annotated[int, Field(ge=0, lt=2**53)]
_Place = Annotated[float, Field(ge=0, lt=2**53)]


class _Query(BaseModel):
    """All that a route may be given, besides the runs."""

    version: str = ""
    name: str = ""  # of a metric, of something shown, or of its file
    number: _Count = 0  # of a step, an entry, a shown item or a command
    x: Literal["steps", "epochs", "samples", "time"] = "steps"
    first: _Place = 0
    last: _Place | None = None
    width: int = Field(default=1000, ge=1, le=8000)
    smooth: int = Field(default=1, ge=1, le=10**6)
    marks: bool = True


class Page:
    """Methods that are not async are run in threads, so a long read holds up no command."""

    def __init__(self, catalog: Catalog, commands: Commands) -> None:
        self._catalog, self._commands, self._table = catalog, commands, Table(catalog)

    def routes(self) -> list[Route]:
        reads = [self.runs, self.scores, self.run, self.story, self.config, self.curves, self.row]
        reads += [self.gallery, self.shown, self.image, self.commands, self.answer]
        return [
            *(Route(f"/page/{read.__name__}", read) for read in reads),
            Route("/page/command", self.command, methods=["POST"]),
            Route("/page/cancel", self.cancel, methods=["POST"]),
        ]

    def runs(self, request: Request) -> Response:
        """All that an idle page asks. It has no body while the page's `version` is the newest."""
        overview = self._table.overview() | {"commands": self._commands_stamp()}
        version = str(zlib.crc32(to_json(overview)))
        if _query(request).version == version:
            return Response(status_code=204)
        return as_json(overview | {"version": version})

    def scores(self, request: Request) -> Response:
        return as_json(self._table.scores(_query(request).name))

    def run(self, request: Request) -> Response:
        run, commands = self._catalog.open(name := name_in(request)), self._commands_stamp()
        details = run.details()
        details |= {"name": name, "commands": commands}
        details["parent"] = self._catalog.parent_of(run, details["origin"])
        return as_json(details | {"checkpoints": self._catalog.checkpoints_of(run)})

    def story(self, request: Request) -> Response:
        query = _query(request)
        return as_json(self._catalog.open(name_in(request)).story(query.version, query.number))

    def config(self, request: Request) -> Response:
        config = flat(self._catalog.config_of(self._catalog.open(name_in(request))))
        return as_json([(key, config_text(value)) for key, value in config.items()])

    def curves(self, request: Request) -> Response:
        """Of each `run`. One that cannot be drawn has a `notice`, and hides no other."""
        query, found = _query(request), []
        view = View(0, 0, query.width, query.smooth)
        for name in request.query_params.getlist("run"):
            try:
                drawn = self._catalog.open(name).curves(query.x, query.first, query.last, view)
            except (OSError, ValueError, LookupError) as error:
                why = str(error) if type(error) is LookupError else f"cannot be read: {error}"
                drawn = {"curves": [], "marks": [], "end": 0, "steps": None, "notice": why}
            found.append(drawn if query.marks else drawn | {"marks": []})
            self._catalog.trim()
        return as_json(found)

    def row(self, request: Request) -> Response:
        run, step = self._catalog.open(name_in(request)), _query(request).number
        saves = [saved["step"] for saved in self._catalog.checkpoints_of(run)]
        before = max((saved for saved in saves if saved <= step), default=None)
        return as_json({"values": run.row(step), "checkpoint": before})

    def gallery(self, request: Request) -> Response:
        """How often each name was shown, and its last item."""
        items = self._catalog.open(name_in(request)).gallery.items()
        return as_json([own[-1] | {"count": len(own)} for own in items.values()])

    def shown(self, request: Request) -> Response:
        query = _query(request)
        own = self._catalog.open(name_in(request)).gallery.items().get(query.name)
        if not own:
            raise FileNotFoundError(f"the run has shown nothing as {query.name!r}")
        return as_json(own[min(query.number, len(own) - 1)])

    def image(self, request: Request) -> Response:
        path = self._catalog.image_of(self._catalog.open(name_in(request)), _query(request).name)
        return FileResponse(path, media_type="image/png")

    def commands(self, request: Request) -> Response:
        return as_json({"stamp": self._commands_stamp(), "list": self._commands.listed()})

    def answer(self, request: Request) -> Response:
        return as_json(self._commands.find(_query(request).number).as_data())

    async def command(self, request: Request) -> Response:
        """It gives the command as it stands, or the step of a snapshot that it `would_replace`."""
        command = Command.model_validate_json(await request.body())
        return as_json(await run_in_threadpool(self._send, name_in(request), command))

    def cancel(self, request: Request) -> Response:
        self._commands.cancel(_query(request).number)
        return Response(status_code=204)

    def _send(self, name: str, command: Command) -> dict[str, Any]:
        run = self._catalog.open(name)
        if command.command == "snapshot" and command.name and not command.replace:
            for saved in run.control.checkpoints():
                if saved.name == command.name:
                    return {"would_replace": saved.step}
        return self._commands.send(name, run, command).as_data()

    def _commands_stamp(self) -> int:
        return zlib.crc32(to_json([(e["id"], e["state"]) for e in self._commands.listed()]))


def _query(request: Request) -> _Query:
    return _Query.model_validate(dict(request.query_params))
