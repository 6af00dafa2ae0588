"""The routes under /api, which scripts may rely on. The page uses only the download."""

from collections.abc import Iterator
from tempfile import TemporaryFile
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from paceline.dashboard.catalog import Catalog
from paceline.dashboard.commands import Command, Commands
from paceline.dashboard.curve import View
from paceline.dashboard.replies import as_json, name_in
from paceline.store.control import Control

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


class Api:
    """Methods that are not async are run in threads, so a long read holds up no command."""

    def __init__(self, catalog: Catalog, commands: Commands) -> None:
        self._catalog, self._commands = catalog, commands

    def routes(self) -> list[Route]:
        reads = (self.runs, self.run, self.curves, self.csv)
        return [
            *(Route(f"/api/{read.__name__}", read) for read in reads),
            Route("/api/command", self.command, methods=["POST"]),
        ]

    def runs(self, request: Request) -> Response:
        briefs = [self._brief(name) for name in self._catalog.names()]
        return as_json({"folder": self._catalog.root.name, "runs": briefs})

    def run(self, request: Request) -> Response:
        run = self._catalog.open(name := name_in(request))
        status, journal = run.control.status(), run.control.journal()
        origin = next((entry for entry in reversed(journal) if "parent" in entry), None)
        return as_json(
            {
                "name": name,
                "parent": self._catalog.parent_of(run, origin),
                "status": status,
                "journal": journal,
                "epochs": run.control.epochs(),
                "checkpoints": self._catalog.checkpoints_of(run),
            }
        )

    def curves(self, request: Request) -> Response:
        view = View(**_Query.model_validate(dict(request.query_params)).model_dump())
        curves = self._catalog.open(name_in(request)).history.curves()
        self._catalog.trim()
        return as_json([{"name": name, **curve.drawn(view)} for name, curve in curves.items()])

    def csv(self, request: Request) -> Response:
        control = self._catalog.open(name_in(request)).control
        control.status()  # a corrupt run is refused before the download starts
        file_name = quote(f"{control.path.name}.csv", safe="")
        headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{file_name}"}
        return StreamingResponse(_exported(control), media_type="text/csv", headers=headers)

    async def command(self, request: Request) -> Response:
        """It answers once the run has."""
        command = Command(**_Command.model_validate_json(await request.body()).model_dump())
        return as_json(await run_in_threadpool(self._carry_out, name_in(request), command))

    def _carry_out(self, name: str, command: Command) -> Any:
        sent = self._commands.send(name, self._catalog.open(name), command)
        sent.ended.wait()
        if sent.error is not None:
            raise sent.error
        return sent.outcome["answer"]

    def _brief(self, name: str) -> dict[str, Any]:
        try:
            status = self._catalog.open(name).control.status()
        except (OSError, ValueError):  # it must not hide the others; `run` says what is wrong
            return {"name": name, "status": "unreadable"}
        facts = ("status", "next_step", "total_steps", "updated")
        return {"name": name} | {fact: getattr(status, fact) for fact in facts}


def _exported(control: Control) -> Iterator[str]:
    with TemporaryFile("w+", encoding="utf-8", newline="") as file:
        control.export(file)
        file.seek(0)
        while block := file.read(2**20):
            yield block
