"""How an exception in a model is worded for the log and for clients."""

import traceback
from pathlib import Path

from inferlane.core.errors import Code, InferenceError, LoadError
from inferlane.core.redaction import public

_OUR_CODE = str(Path(__file__).parent.parent)


def model_traceback(error: BaseException) -> str:
    """The traceback from the model's first frame on. The frames above it are the server's."""
    if isinstance(error, LoadError | InferenceError):
        return str(error)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(
        (_OUR_CODE + "/", "<frozen importlib")
    ):
        frames = frames.tb_next
    if frames is None and not isinstance(error, SyntaxError):
        frames = error.__traceback__
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def batch_failure(instance: str, error: BaseException) -> InferenceError:
    prefix = f"Failed to process the request(s) for model '{instance}', message: "
    if isinstance(error, InferenceError):
        return error.prefixed(prefix)
    return InferenceError(Code.INTERNAL, prefix + public(error))
