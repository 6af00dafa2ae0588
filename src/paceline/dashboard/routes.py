"""The routes under /page. They are private to the page, and change with it."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import BaseModel, Field
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, Response, StreamingResponse
from starlette.routing import Route

from paceline.dashboard import reports
from paceline.dashboard.axis import NoAxis
from paceline.dashboard.bands import mean_curves
from paceline.dashboard.catalog import Catalog
from paceline.dashboard.commands import Command, Commands
from paceline.dashboard.curve import View
from paceline.dashboard.replies import as_json, name_in
from paceline.dashboard.run_view import RunView
from paceline.dashboard.table import Table
from paceline.dashboard.texts import Verbatim, config_text
from paceline.store import debug_reports
from paceline.store.configs import flat
from paceline.store.control import Control
from paceline.store.steering.lifecycle import LIVE

_Count = Annotated[int, Field(ge=0, lt=2**53)]
_Position = Annotated[float, Field(ge=0, lt=2**53)]


class _Query(BaseModel):
    """All that a route may be given, besides the lists `run` and `over`."""

    version: str = ""
    name: str = ""  # of a metric, of a text or an image, or of its file
    number: _Count = 0  # of a step, an entry, a text, an image or a command
    highest: bool | None = None  # whether that is best
    x: Literal["steps", "epochs", "samples", "time"] = "steps"
    first: _Position = 0
    last: _Position | None = None
    width: int = Field(default=1000, ge=1, le=8000)
    smooth: int = Field(default=1, ge=1, le=10**6)
    marks: bool = True


class Routes:
    """Methods that are not async are run in threads, so a long read holds up no command."""

    def __init__(self, catalog: Catalog, commands: Commands) -> None:
        self._catalog, self._commands, self._table = catalog, commands, Table(catalog)

    def listed(self) -> list[Route]:
        reads = [self.runs, self.ranking, self.run, self.journal, self.config, self.csv]
        reads += [self.curves, self.mean_curves, self.positions, self.step]
        reads += [self.provenance, self.diff, self.debugged, self.sample]
        reads += [self.gallery, self.media, self.image, self.commands, self.answer]
        return [
            *(Route(f"/page/{read.__name__}", read) for read in reads),
            Route("/page/command", self.command, methods=["POST"]),
            Route("/page/cancel", self.cancel, methods=["POST"]),
        ]

    def runs(self, request: Request) -> Response:
        """All that an idle page asks. It has no body while the page's `version` is the newest."""
        overview = self._table.overview() | {"commands": self._commands_stamp()}
        version = str(zlib.crc32(to_json(overview, fallback=str)))
        if _query(request).version == version:
            return Response(status_code=204)
        return as_json(overview | {"version": version})

    def ranking(self, request: Request) -> Response:
        query, over = _query(request), request.query_params.getlist("over")
        return as_json(self._table.ranking(query.name, query.highest, over))

    def run(self, request: Request) -> Response:
        run, commands = self._open(request), self._commands_stamp()
        details = run.details()
        details["parent"] = self._catalog.parent_of(run, details["origin"])
        details |= {"name": Verbatim(name_in(request)), "commands": commands}
        return as_json(details | {"checkpoints": self._catalog.checkpoints_of(run)})

    def journal(self, request: Request) -> Response:
        query = _query(request)
        return as_json(self._open(request).journal(query.version, query.number))

    def config(self, request: Request) -> Response:
        config = flat(self._catalog.config_of(self._open(request)))
        return as_json([(key, config_text(value)) for key, value in config.items()])

    def csv(self, request: Request) -> Response:
        control = self._open(request).control
        control.status()  # a corrupt run is refused before the download starts
        file_name = quote(f"{control.path.name}.csv", safe="")
        headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{file_name}"}
        return StreamingResponse(_exported(control), media_type="text/csv", headers=headers)

    def curves(self, request: Request) -> Response:
        """Of each `run`. One that cannot be drawn has a `notice`, and hides no other."""
        query, found = _query(request), []
        view = View(0, 0, query.width, query.smooth)
        for name in request.query_params.getlist("run"):
            try:
                drawn = self._catalog.open(name).curves(query.x, query.first, query.last, view)
            except (OSError, ValueError) as error:
                drawn = _not_drawn(_why(error))
            found.append(drawn if query.marks else drawn | {"marks": []})
            self._catalog.trim()
        return as_json(found)

    def mean_curves(self, request: Request) -> Response:
        """Of all that are given as `run`."""
        query, names = _query(request), request.query_params.getlist("run")
        if not names:
            return as_json(_not_drawn("has no run that counts yet"))
        try:
            runs = [self._catalog.open(name) for name in names]
            drawn = mean_curves(runs, query.x, query.first, query.last, query.width, query.smooth)
        except (OSError, ValueError) as error:
            drawn = _not_drawn(f"has a run that {_why(error)}")
        self._catalog.trim()
        return as_json(drawn)

    def positions(self, request: Request) -> Response:
        """Where the steps `first` to `last` lie on the axis `x`."""
        query = _query(request)
        # The other axes count what has been done by a step's end.
        start = query.first - (query.x != "steps")
        return as_json(self._open(request).axis(query.x).of([start, query.last or 0]))

    def step(self, request: Request) -> Response:
        """Its values, its report, and what a rewind to before it would do, or the `refusal`."""
        run, step = self._open(request), _query(request).number
        saves, status = run.control.checkpoints(), run.control.status().status
        # One that is not live needs no checkpoint to go back to its start.
        earlier = [saved.step for saved in saves if saved.step <= step]
        target = max(earlier, default=None if status in LIVE else 0)
        no_target = "No checkpoint from before it is left. To skip it, stop the run first."
        later = [saved for saved in saves if saved.snapshot and saved.step > step]
        return as_json(
            {
                "values": run.row(step),
                "status": status,
                "refusal": run.why_not_skip(step) or (no_target if target is None else None),
                "debug": reports.debug_of(self._catalog, run, step),
                "checkpoint": target,
                "snapshots": [saved.name or f"step {saved.step:,}" for saved in later],
            }
        )

    def gallery(self, request: Request) -> Response:
        """For each name, how many texts or images it has, and the last."""
        items = self._open(request).media.items()
        return as_json([own[-1] | {"count": len(own)} for own in items.values()])

    def media(self, request: Request) -> Response:
        query = _query(request)
        if not (own := self._open(request).media.items().get(query.name)):
            raise FileNotFoundError(f"the run has no text or image named {query.name!r}")
        return as_json(own[min(query.number, len(own) - 1)])

    def image(self, request: Request) -> Response:
        return self._image(self._open(request).folder.media, _query(request).name)

    def sample(self, request: Request) -> Response:
        """The image of a sample that the report of a step blames."""
        query, folder = _query(request), self._open(request).folder
        return self._image(debug_reports.path_of(folder, query.number), query.name)

    def provenance(self, request: Request) -> Response:
        return as_json(reports.provenance_of(self._open(request)))

    def diff(self, request: Request) -> Response:
        a, b = map(self._catalog.open, request.query_params.getlist("run"))
        return as_json(reports.diff_of(self._catalog, a, b))

    def debugged(self, request: Request) -> Response:
        return as_json(reports.debugged(self._catalog, self._open(request)))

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

    def _image(self, directory: Path, file: str) -> Response:
        return FileResponse(self._catalog.image_in(directory, file), media_type="image/png")

    def _open(self, request: Request) -> RunView:
        return self._catalog.open(name_in(request))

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


def _why(error: Exception) -> str:
    return str(error) if isinstance(error, NoAxis) else f"cannot be read: {error}"


def _not_drawn(notice: str) -> dict[str, Any]:
    return {"curves": [], "marks": [], "end": 0, "steps": None, "notice": notice}


def _exported(control: Control) -> Iterator[str]:
    with TemporaryFile("w+", encoding="utf-8", newline="") as file:
        control.export(file)
        file.seek(0)
        while block := file.read(2**20):
            yield block
