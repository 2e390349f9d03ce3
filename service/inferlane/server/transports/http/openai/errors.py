"""Errors in the form, and with the statuses, that OpenAI's clients expect."""

from collections.abc import Mapping
from typing import Any

from aiohttp import web

from inferlane.core.errors import Code, InferenceError, printable
from inferlane.core.request import Response
from inferlane.core.text_models import ERROR_CODE, ERROR_PARAM
from inferlane.server.scheduling.admission import queue_is_full
from inferlane.server.transports.http import status

# Triton's clients expect other statuses for these two, so only its phrases tell them apart.
_QUEUE_IS_FULL, _WORKER_DIED = queue_is_full("").message, "Stub process "

# The type and the code that go with a status.
_KINDS = {
    401: ("authentication_error", "invalid_api_key"),
    403: ("permission_error", None),
    429: ("rate_limit_error", "rate_limit_exceeded"),
}


class OpenAIError(InferenceError):
    """An error that knows the option at fault, or has one of OpenAI's codes as its `reason`."""

    def __init__(self, code: Code, message: str, param: str = "", reason: str = "") -> None:
        super().__init__(code, message)
        self.param = param
        self.reason = reason


def bad_option(param: str, problem: str, reason: str = "") -> OpenAIError:
    return OpenAIError(Code.INVALID_ARG, f"'{param[:200]}' {problem}", param[:200], reason)


def model_not_found(message: str) -> OpenAIError:
    return OpenAIError(Code.NOT_FOUND, message, "model", "model_not_found")


def check(response: Response, params: Mapping[str, str]) -> None:
    """Raises the response's error. `params` has the caller's names for the model's own."""
    if error := response.error:
        parameters = response.parameters or {}
        param, reason = str(parameters.get(ERROR_PARAM, "")), str(parameters.get(ERROR_CODE, ""))
        ours = params.get(param, param)
        raise OpenAIError(error.code, error.message.replace(param, ours), ours, reason)


def is_queue_full(error: InferenceError) -> bool:
    return error.code is Code.UNAVAILABLE and error.message.startswith(_QUEUE_IS_FULL)


def status_of(error: InferenceError) -> int:
    if error.code is Code.INTERNAL and error.message.startswith(_WORKER_DIED):
        return 503
    return 429 if is_queue_full(error) else status.status_of(error)


def error_document(error: InferenceError) -> dict[str, Any]:
    number = status_of(error)
    usual = "invalid_request_error" if number < 500 else "server_error"
    kind, code = _KINDS.get(number, (usual, None))
    message, param = status.error_document(error)["error"], None
    if isinstance(error, OpenAIError):
        param, code = printable(error.param) or None, error.reason or code
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def refusal(error: InferenceError) -> web.Response:
    response = status.answer(error_document(error), status_of(error))
    if isinstance(error, status.HttpError):
        response.headers.update(error.headers)
    return response
