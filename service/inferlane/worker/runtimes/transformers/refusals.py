"""Errors that say which field of a request is at fault, as the OpenAI routes must."""

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Parameter
from inferlane.core.text_models import ERROR_CODE, ERROR_PARAM
from inferlane.worker.runtimes.base import Task


class Refusal(InferenceError):
    def __init__(self, field: str, message: str, code: str = "") -> None:
        super().__init__(Code.INVALID_ARG, message)
        self.parameters: dict[str, Parameter] = {ERROR_PARAM: field}
        if code:
            self.parameters[ERROR_CODE] = code


def refuse(task: Task, error: InferenceError) -> None:
    task.respond(None, error.parameters if isinstance(error, Refusal) else None, error)
