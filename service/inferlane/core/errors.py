"""What can go wrong, in terms that no transport owns."""

import difflib
from collections.abc import Iterable
from enum import IntEnum


class Code(IntEnum):
    """Why a request failed. The numbers are those of Triton's `TritonError`."""

    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7
    # Triton has none of these.
    UNAUTHENTICATED = 8
    PERMISSION_DENIED = 9
    RESOURCE_EXHAUSTED = 10
    DEADLINE_EXCEEDED = 11

    @property
    def for_models(self) -> "Code":
        """The nearest that a Triton model knows."""
        if self in (Code.RESOURCE_EXHAUSTED, Code.DEADLINE_EXCEEDED):
            return Code.UNAVAILABLE
        return self if self <= Code.CANCELLED else Code.INVALID_ARG


class InferenceError(Exception):
    """A failure that ends one request. Its message goes to the client."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message

    def prefixed(self, prefix: str) -> "InferenceError":
        return InferenceError(self.code, prefix + self.message)


class Refusal(InferenceError):
    """What `submit` raised in another process, and so could only be delivered as a response."""


class LoadError(Exception):
    """A model cannot be served. Its message goes to the log and the repository index."""

    @property
    def summary(self) -> str:
        """The first line, which has no traceback."""
        return str(self).partition("\n")[0]


class ConfigError(LoadError):
    """A mistake in a model's config, at a path of fields such as `("input", 1, "dims")`."""

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path = path


class StartupError(Exception):
    """The server cannot start."""


def invalid(message: str) -> InferenceError:
    return InferenceError(Code.INVALID_ARG, message)


def describe(error: BaseException) -> str:
    """An exception's type and text, without the traceback."""
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def printable(text: str) -> str:
    """An exact `str` with lone surrogates escaped, since protobuf and gRPC cannot carry them."""
    return str.encode(text, "utf-8", "backslashreplace").decode()


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, if any is near."""
    by_lowercase = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word[:200].lower(), by_lowercase, n=1)
    return f"; did you mean '{by_lowercase[near[0]]}'?" if near else ""
