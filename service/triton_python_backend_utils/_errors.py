"""The two ways in which a model meets an error."""

from inferlane.core.errors import Code, printable


class TritonModelException(Exception):
    """Raised when this module is misused, and by models to fail a whole batch."""

    __module__ = "triton_python_backend_utils"


class TritonError:
    """The failure of one request. It is put in a response, not raised."""

    __slots__ = ("_code", "_message")

    ErrorCode = Code
    UNKNOWN = Code.UNKNOWN
    INTERNAL = Code.INTERNAL
    NOT_FOUND = Code.NOT_FOUND
    INVALID_ARG = Code.INVALID_ARG
    UNAVAILABLE = Code.UNAVAILABLE
    UNSUPPORTED = Code.UNSUPPORTED
    ALREADY_EXISTS = Code.ALREADY_EXISTS
    CANCELLED = Code.CANCELLED

    def __init__(self, message: str, code: Code = Code.INTERNAL) -> None:
        self._message = as_text("message", message)
        if code not in range(Code.CANCELLED + 1):
            raise TypeError(f"code must be a constant such as TritonError.INTERNAL, got {code!r}")
        self._code = Code(code)

    def message(self) -> str:
        return self._message

    def code(self) -> Code:
        return self._code

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, {self._code.name})"


def as_text(argument: str, value: object) -> str:
    """Text that can be sent. Triton's bindings take bytes for a string too."""
    if type(value) is str and value.isascii():
        return value
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    raise TypeError(f"{argument} must be a str, got {type(value).__name__}")
