"""What all routes share: the run that is meant, JSON, and errors as plain text."""

from collections.abc import Callable
from typing import Any

import numpy as np
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from paceline.store.secrets import masked

_STATUS_CODES: dict[type[Exception], int] = {
    ValueError: 400,  # a malformed request or a corrupt run
    PermissionError: 403,
    FileNotFoundError: 404,
    FileExistsError: 404,
    RuntimeError: 409,  # too many commands wait, or the server is ending
    OSError: 503,  # a file cannot be read
}


def name_in(request: Request) -> str:
    return request.query_params.get("run", ".")


def as_json(value: Any) -> Response:
    """With no secret in any text, as an old folder may hold them.

    JSON has no NaN or Infinity, so they travel as strings, which JavaScript can read.
    """
    text = to_json(masked(value), inf_nan_mode="strings", fallback=_as_plain)
    return Response(text, media_type="application/json")


def _as_plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else str(value)


def refusals() -> dict[type[Exception], Callable[[Request, Exception], Response]]:
    return {kind: _refusal(code) for kind, code in _STATUS_CODES.items()}


def _refusal(code: int) -> Callable[[Request, Exception], Response]:
    return lambda request, error: PlainTextResponse(masked(_plainly(error)), code)


def _plainly(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    fault = error.errors()[0]
    name = ".".join(map(str, fault["loc"])) or "the request"
    if fault["type"] == "missing":
        return f"{name} is missing"
    return f"{name} is {fault['input']!r}; {fault['msg'].replace('Input', 'it', 1)}"
