"""Turns our errors into HTTP answers."""

import json
from collections.abc import Mapping

import orjson
from aiohttp import web

from inferlane.core.errors import Code, InferenceError, printable

_STATUSES = {
    Code.UNKNOWN: 400,
    Code.INTERNAL: 500,
    Code.NOT_FOUND: 404,
    Code.INVALID_ARG: 400,
    Code.UNAVAILABLE: 503,
    Code.UNSUPPORTED: 501,
    Code.ALREADY_EXISTS: 400,
    Code.CANCELLED: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.DEADLINE_EXCEEDED: 504,
}
_MAX_ERROR_CHARACTERS = 64 << 10
JSON = {"Content-Type": "application/json"}
EVENTS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}
OUT_OF_TIME = "the server stopped before the request was answered (--exit-timeout-secs)"


class HttpError(InferenceError):
    """A mistake in the use of HTTP itself, for which it has a status of its own."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(Code.INVALID_ARG, message)
        self.status = status
        self.headers = headers or {}


def status_of(error: InferenceError) -> int:
    return error.status if isinstance(error, HttpError) else _STATUSES[error.code]


def error_document(error: InferenceError) -> dict[str, str]:
    return {"error": printable(error.message[:_MAX_ERROR_CHARACTERS]) or error.code.name}


def refusal(error: InferenceError) -> web.Response:
    response = answer(error_document(error), status_of(error))
    if isinstance(error, HttpError):
        response.headers.update(error.headers)
    return response


def answer(document: object, status: int = 200) -> web.Response:
    return web.Response(body=dumps(document), status=status, headers=JSON)


_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def dumps(document: object) -> bytes:
    """ASCII, since some readers of events end a line at any of Unicode's line breaks."""
    try:
        data = orjson.dumps(document)
        if data.isascii() and b"null" not in data:  # orjson also writes NaN and Infinity as null
            return data
    except orjson.JSONEncodeError:  # such as a lone surrogate, or an integer past 64 bits
        pass
    return _encode(document).encode()
