"""The credit window, which is the one way that a slow consumer slows a producer."""

from collections.abc import Callable

# What a response costs beside its tensors, so that tiny ones are bounded too.
RESPONSE_OVERHEAD = 512


class Window:
    """Limits the bytes that a producer has sent and its consumer has not yet taken.

    The window closes when `size` bytes are outstanding, and the producer must then wait. Only the
    consumer reopens it, by taking at least half of them, so memory stays bounded however slow the
    consumer is. A response is never split or dropped: the one that closes the window may be of any
    size, and those that were already on their way still count.

    Each hop has a window of its own. When one closes, its producer stops taking from the hop before
    it, which closes in turn, until the model's `send` waits.
    """

    __slots__ = ("_on_change", "_size", "is_open", "nbytes")

    def __init__(self, size: int, on_change: Callable[[], None] | None = None) -> None:
        self._size = size
        self._on_change = on_change
        self.nbytes = 0
        self.is_open = True

    def fill(self, nbytes: int) -> None:
        self.nbytes += nbytes
        if self.is_open and self.nbytes >= self._size:
            self._toggle()

    def drain(self, nbytes: int) -> None:
        self.nbytes -= nbytes
        if not self.is_open and self.nbytes <= self._size // 2:
            self._toggle()

    def _toggle(self) -> None:
        self.is_open = not self.is_open
        if self._on_change:
            self._on_change()
