"""What all routes share: the run that is meant, JSON, and errors as plain text."""

from collections.abc import Callable
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

_STATUS_CODES: dict[type[Exception], int] = {
    ValueError: 400,  # a malformed request, a refused command or a corrupt run
    PermissionError: 403,
    FileNotFoundError: 404,
    FileExistsError: 404,
    RuntimeError: 409,  # no process is there to take the command
    OSError: 503,  # a file cannot be read, or the server is ending
    TimeoutError: 504,
}


def name_in(request: Request) -> str:
    return request.query_params.get("run", ".")


def as_json(value: Any) -> Response:
    """JSON has no NaN or Infinity, so they travel as strings, which JavaScript can read."""
    return Response(to_json(value, inf_nan_mode="strings"), media_type="application/json")


def refusals() -> dict[type[Exception], Callable[[Request, Exception], Response]]:
    return {kind: _refusal(code) for kind, code in _STATUS_CODES.items()}


def _refusal(code: int) -> Callable[[Request, Exception], Response]:
    return lambda request, error: PlainTextResponse(_plainly(error), code)


def _plainly(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    fault = error.errors()[0]
    place = ".".join(map(str, fault["loc"])) or "the request"
    if fault["type"] == "missing":
        return f"{place} is missing"
    return f"{place} is {fault['input']!r}; {fault['msg'].replace('Input', 'it', 1)}"
