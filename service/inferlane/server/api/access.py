"""Bearer tokens, and what each allows."""

import functools
import hashlib
import hmac
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from enum import Enum, auto
from pathlib import Path
from typing import TypeAlias

from inferlane.core.errors import Code, InferenceError, StartupError
from inferlane.core.request import Call, Deliver, Request, Servable
from inferlane.server.api.watched_files import WatchedFiles

HEADER = "authorization"
CHALLENGE = {"WWW-Authenticate": "Bearer"}

# Gives digests, which are all of one length, so that comparing them reveals nothing.
# It is pickled for the front ends.
Tokens: TypeAlias = Callable[[], Sequence[bytes]]

_may_control = ContextVar("may_control", default=False)


class Scope(Enum):
    """What a call needs its token to allow."""

    NONE = auto()
    USE = auto()
    CONTROL = auto()


class Access:
    """With no control tokens, a use token allows everything. With no use tokens, use is open."""

    def __init__(self, use: Tokens | None, control: Tokens | None) -> None:
        self._use = use
        self._control = control

    def admit(self, scope: Scope, authorization: str) -> InferenceError | None:
        """Returns the refusal, if any. Call it in the request's task: it sets a ContextVar."""
        if scope is Scope.NONE:
            return None
        token = _bearer(authorization)
        digest = _digest(token)
        uses = _is_among(digest, self._use)
        controls = _is_among(digest, self._control) if self._control else uses
        _may_control.set(controls)
        if controls or (scope is Scope.USE and (uses or not self._use)):
            return None
        if uses:
            return InferenceError(Code.PERMISSION_DENIED, "this call needs the control token")
        wanted = "the control token" if scope is Scope.CONTROL and self._control else "a token"
        problem = "the token is not valid" if token else f"this call needs {wanted}"
        return InferenceError(
            Code.UNAUTHENTICATED, f"{problem}; send the header 'authorization: Bearer TOKEN'"
        )

    def caller_may_control(self) -> bool:
        return _may_control.get()

    def withhold(self, model: Servable, request: Request, deliver: Deliver) -> Call:
        """An `Interceptor` that hides the server's tokens from models, but not other tokens."""
        header = request.header
        if header.parameters or header.metadata:
            request.amend(
                parameters=dict(filter(self._is_harmless, header.parameters.items())),
                metadata=tuple(filter(self._is_harmless, header.metadata)),
            )
        return model.submit(request, deliver)

    def _is_harmless(self, header: tuple[str, object]) -> bool:
        name, value = header
        return name.lower() != HEADER or not (
            self._use or _is_among(_digest(_bearer(str(value))), self._control)
        )


def tokens_in_file(what: str, path: Path) -> Tokens:
    """Raises StartupError, as does `tokens_in_variable`."""
    return WatchedFiles(what, [path], functools.partial(_parse_file, path)).current


def tokens_in_variable(name: str, text: str) -> Tokens:
    try:
        digests = _parse(name, text)
    except ValueError as error:
        raise StartupError(str(error)) from None
    return digests.copy


def _parse_file(path: Path, content: bytes) -> list[bytes]:
    return _parse(str(path), content.decode("utf-8-sig", "replace"))


def _parse(source: str, text: str) -> list[bytes]:
    """Its errors are logged, so they must not quote a token."""
    tokens = [line.strip() for line in text.splitlines() if line.strip()]
    if not tokens:
        raise ValueError(f"{source} holds no token")
    if not all(re.fullmatch(r"[!-~]+", token) for token in tokens):
        raise ValueError(f"{source} must hold one token a line, in ASCII without spaces")
    return [_digest(token) for token in tokens]


def _bearer(authorization: str) -> str:
    scheme, _, token = authorization.strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode("utf-8", "backslashreplace")).digest()


def _is_among(digest: bytes, tokens: Tokens | None) -> bool:
    return tokens is not None and sum(hmac.compare_digest(digest, known) for known in tokens()) > 0
