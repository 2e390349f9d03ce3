"""How an exception in a model is worded for the log and for clients."""

import logging
import traceback
from collections.abc import Iterable
from pathlib import Path

from inferlane.core.errors import Code, InferenceError, LoadError
from inferlane.core.redaction import public
from inferlane.worker.runtimes.base import Services, Task

OUR_CODE = f"{Path(__file__).parents[2]}/"


def model_traceback(error: BaseException) -> str:
    """The traceback from the model's first frame on. The frames above it are the server's."""
    if isinstance(error, LoadError | InferenceError):
        return str(error)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith((OUR_CODE, "<frozen importlib")):
        frames = frames.tb_next
    if frames is None and not isinstance(error, SyntaxError):
        frames = error.__traceback__
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def log_failure(services: Services, what: str, error: BaseException, tasks: Iterable[Task]) -> None:
    call_ids = [call_id for task in tasks for call_id in task.call_ids]
    services.log(logging.ERROR, f"{what} failed:\n{model_traceback(error)}", call_ids)


def batch_failure(instance: str, error: BaseException) -> InferenceError:
    prefix = f"Failed to process the request(s) for model '{instance}', message: "
    if isinstance(error, InferenceError):
        return error.prefixed(prefix)
    return InferenceError(Code.INTERNAL, prefix + public(error))
