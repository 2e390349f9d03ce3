"""Errors that have an HTTP status, which is how hosted models word theirs."""

from collections.abc import Mapping

from inferlane.core.errors import InferenceError
from inferlane.core.redaction import public

# By name, so that none of these packages need be installed.
_STATUSES = {
    ("kserve", "InvalidInput"): 400,
    ("kserve", "ModelNotFound"): 404,
    ("kserve", "ModelNotReady"): 503,
    ("kserve", "InferenceError"): 500,
    ("kserve", "UnsupportedProtocol"): 501,
}


class Refusal(Exception):
    def __init__(self, status: int, detail: object, headers: Mapping[str, str] | None = None):
        super().__init__(status, detail)
        self.status = status
        self.detail = detail  # text, or anything that JSON can hold
        self.headers = dict(headers or {})


def intended_refusal(error: BaseException) -> Refusal | None:
    """None for an exception that the model did not mean for its client."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InferenceError):  # from reading the request
        return Refusal(400, error.message)
    for kind in type(error).__mro__:
        key, fields = (kind.__module__.partition(".")[0], kind.__name__), vars(error)
        if key == ("starlette", "HTTPException"):
            return Refusal(int(fields["status_code"]), fields["detail"], fields.get("headers"))
        if key == ("tornado", "HTTPError") and "status_code" in fields:
            reason = fields.get("reason") or getattr(error, "log_message", None) or str(error)
            return Refusal(int(fields["status_code"]), reason)
        if key in _STATUSES:
            return Refusal(_STATUSES[key], str(error))
    return None


def failure(error: BaseException) -> Refusal:
    return Refusal(501 if isinstance(error, NotImplementedError) else 500, public(error))
