"""What the scheduler and a front end in another process say to each other.

They also use `Answer`, `Cancel`, `Release` and `Log` of `messages.py`, whose names for tensors,
headers and errors apply here. Both run the server's own code, so rare and rich values are pickled.
"""

from typing import Any, NamedTuple, TypeAlias

# In both directions.


class Question(NamedTuple):
    """Call a coroutine by name. The `Answer` holds its pickled result or exception."""

    question_id: int
    method: str
    arguments: bytes


class Withdraw(NamedTuple):
    """Nobody waits for the answer any more."""

    question_id: int


class Taken(NamedTuple):
    """Requests or responses of this cost have been handled, which drains the sender's window."""

    cost: int


# From a front end.


class Submit(NamedTuple):
    call_id: int
    model_id: int  # names one load of one version
    header: tuple[Any, ...]
    inputs: list[Any]
    cost: int
    accepted: tuple[Any, ...] | None  # the fields of an `Accepted`, if the front end has checked it
    extensions: bytes | None  # pickled, if it uses shared memory
    noted_headers: dict[str, str] | None  # if requests are observed
    origin: int  # the number of the stream on which it starts a sequence, or 0


class CloseOrigin(NamedTuple):
    origin: int


class Pause(NamedTuple):
    call_id: int
    paused: bool


# From the scheduler.


class Respond(NamedTuple):
    call_id: int
    outputs: list[Any] | None
    parameters: dict[str, Any] | None
    error: tuple[int, str] | None
    final: bool
    cost: int
    written: dict[str, int] | None  # the sizes of the outputs that went to shared memory
    version: str


class Refuse(NamedTuple):
    call_id: int
    error: tuple[int, str]


FromFrontEnd: TypeAlias = Submit | CloseOrigin | Pause
FrontEndMessage: TypeAlias = Question | Withdraw | Taken | FromFrontEnd | Respond | Refuse
