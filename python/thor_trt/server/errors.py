"""Errors in OpenAI's form. Its clients retry a 429 or a 5xx, so a caller's mistake is neither."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import Response

from thor_trt.errors import BadRequest, Closed, ContextFull, Error, QueueFull

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_KINDS = {  # The first that fits.
    ContextFull: (400, "context_length_exceeded"),
    BadRequest: (400, None),
    QueueFull: (429, "queue_full"),
    Closed: (503, None),
    Error: (500, None),
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: Problem


def json_response(
    body: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """In ASCII, since a message may quote a lone surrogate."""
    return Response(json.dumps(body), status, headers, "application/json")


def refusal(
    status: int, message: str, code: str | None = None, param: str | None = None
) -> Response:
    kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
    problem = {"message": message, "type": kind, "param": param, "code": code}
    return json_response({"error": problem}, status, _HEADERS.get(status))


def response_to(error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return _invalid(error)
    if isinstance(error, HTTPException):
        response = refusal(error.status_code, f"{error.detail}. /openapi.json describes this API.")
        response.headers.update(error.headers or {})
        return response
    for kind, (status, code) in _KINDS.items():
        if isinstance(error, kind):
            return refusal(status, str(error), code)
    return refusal(500, "the server failed. Its log says why.")


def _invalid(error: RequestValidationError) -> Response:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return refusal(400, f"the body is not JSON: {first['ctx']['error']}.")
    if len(first["loc"]) < 2:
        return refusal(400, "send a JSON object, with the header Content-Type: application/json.")
    # A union gives an error for each of its types. The deepest is of the one that was meant.
    first = max(
        (x for x in error.errors() if x["loc"][1] == first["loc"][1]), key=lambda x: len(x["loc"])
    )
    name, *inner = map(str, first["loc"][1:])
    place = ".".join([name, *(x for x in inner if x != "str" and "[" not in x)])
    if first["type"] == "extra_forbidden":
        message = f"this server does not support {name}. Leave it out."
        return refusal(400, message, "unsupported_parameter", name)
    return refusal(400, f"{place}: {first['msg']}.", param=name)
