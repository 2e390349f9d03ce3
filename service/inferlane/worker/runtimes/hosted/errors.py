"""Hosted models report errors by HTTP status. This maps their exceptions to one."""

from collections.abc import Mapping

from inferlane.core.errors import Code, InferenceError
from inferlane.worker.runtimes.hosted.documents import dumps

_CODES = {
    401: Code.UNAUTHENTICATED,
    403: Code.PERMISSION_DENIED,
    404: Code.NOT_FOUND,
    413: Code.RESOURCE_EXHAUSTED,
    429: Code.RESOURCE_EXHAUSTED,
    501: Code.UNSUPPORTED,
    503: Code.UNAVAILABLE,
    504: Code.DEADLINE_EXCEEDED,
}
# By name, so that none of these packages need be installed.
_STATUSES = {
    ("kserve", "InvalidInput"): 400,
    ("kserve", "ModelNotFound"): 404,
    ("kserve", "ModelNotReady"): 503,
    ("kserve", "InferenceError"): 500,
    ("kserve", "UnsupportedProtocol"): 501,
}


class StatusError(Exception):
    def __init__(self, status: int, detail: object, headers: Mapping[str, str] | None = None):
        super().__init__(status, detail)
        self.status = status
        self.detail = detail  # text, or anything that JSON can hold
        self.headers = dict(headers or {})
        self.code = _CODES.get(status, Code.INVALID_ARG if 400 <= status < 500 else Code.INTERNAL)

    @property
    def message(self) -> str:
        return str(self.detail) if isinstance(self.detail, str) else dumps(self.detail).decode()


def intended_error(error: BaseException) -> StatusError | None:
    """None for an exception that the model did not mean for its client."""
    if isinstance(error, StatusError):
        return error
    if isinstance(error, InferenceError):  # from reading the request
        return StatusError(400, error.message)
    for kind in type(error).__mro__:
        key, fields = (kind.__module__.partition(".")[0], kind.__name__), vars(error)
        if key == ("starlette", "HTTPException"):
            return StatusError(int(fields["status_code"]), fields["detail"], fields.get("headers"))
        if key == ("tornado", "HTTPError") and "status_code" in fields:
            reason = fields.get("reason") or getattr(error, "log_message", None) or str(error)
            return StatusError(int(fields["status_code"]), reason)
        if key in _STATUSES:
            return StatusError(_STATUSES[key], str(error))
    return None
