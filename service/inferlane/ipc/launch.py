"""What a worker is told when it starts."""

import json
import signal
from collections.abc import Sequence
from typing import NamedTuple

ENVIRONMENT_KEY = "_INFERLANE_WORKER"
# Models use SIGUSR1 and SIGUSR2 for themselves.
STACKS_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2 + 2) - 2


class Launch(NamedTuple):
    channel_fd: int
    door_fd: int  # forked children pass a channel of their own through it
    lifeline_fd: int  # reaches end of file when the front end is gone
    arena_fd: int | None
    region: int
    shared: bool  # whether it holds several lanes
    imports: Sequence[str]
    has_terminal: bool

    def dump(self) -> str:
        return json.dumps(self)

    @classmethod
    def load(cls, text: str) -> "Launch":
        return cls(*json.loads(text))
