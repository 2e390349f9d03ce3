"""Bearer tokens, and what each allows."""

import hashlib
import hmac
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from enum import Enum, auto
from pathlib import Path
from typing import TypeAlias

from inferlane.api.watched import Watched
from inferlane.core.errors import Code, InferenceError, StartupError
from inferlane.core.request import Call, Deliver, Request, Servable

HEADER = "authorization"
CHALLENGE = {"WWW-Authenticate": "Bearer"}

# Gives digests, which are all of one length, so that comparing them reveals nothing.
Tokens: TypeAlias = Callable[[], Sequence[bytes]]

_may_control = ContextVar("may_control", default=False)


class Need(Enum):
    NOTHING = auto()
    USE = auto()
    CONTROL = auto()


class Access:
    """Without control tokens, those for use allow everything. Without those, use is open."""

    def __init__(self, use: Tokens | None, control: Tokens | None) -> None:
        self._use = use
        self._control = control

    def admit(self, need: Need, authorization: str) -> InferenceError | None:
        """The refusal, if there is one. It is called in the task that will answer."""
        if need is Need.NOTHING:
            return None
        token = _bearer(authorization)
        digest = _digest(token)
        uses = _is_among(digest, self._use)
        controls = _is_among(digest, self._control) if self._control else uses
        _may_control.set(controls)
        if controls or (need is Need.USE and (uses or not self._use)):
            return None
        if uses:
            return InferenceError(Code.PERMISSION_DENIED, "this call needs the control token")
        wanted = "the control token" if need is Need.CONTROL and self._control else "a token"
        problem = "the token is not valid" if token else f"this call needs {wanted}"
        return InferenceError(
            Code.UNAUTHENTICATED, f"{problem}; send the header 'authorization: Bearer TOKEN'"
        )

    def caller_may_control(self) -> bool:
        return _may_control.get()

    def withhold(self, model: Servable, request: Request, deliver: Deliver) -> Call:
        """An `Interceptor` that keeps the server's tokens from models. Others are theirs to see."""
        if request.parameters:
            request.parameters = dict(filter(self._is_harmless, request.parameters.items()))
        if request.headers:
            request.headers = tuple(filter(self._is_harmless, request.headers))
        return model.submit(request, deliver)

    def _is_harmless(self, header: tuple[str, object]) -> bool:
        name, value = header
        return name.lower() != HEADER or not (
            self._use or _is_among(_digest(_bearer(str(value))), self._control)
        )


def tokens_in_file(what: str, path: Path) -> Tokens:
    """Raises StartupError, like the next."""

    def parse(content: bytes) -> list[bytes]:
        return _parse(str(path), content.decode("utf-8-sig", "replace"))

    return Watched(what, [path], parse).current


def tokens_in_variable(name: str, text: str) -> Tokens:
    try:
        digests = _parse(name, text)
    except ValueError as error:
        raise StartupError(str(error)) from None
    return lambda: digests


def _parse(source: str, text: str) -> list[bytes]:
    """Its errors go to the log, so they quote nothing."""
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
