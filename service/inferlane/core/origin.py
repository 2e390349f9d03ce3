"""The stream that a request came on."""

from collections.abc import Callable


class Origin:
    """Whatever must end with the stream registers here, and leaves if it ends first."""

    __slots__ = ("_callbacks", "is_closed")

    def __init__(self) -> None:
        self.is_closed = False
        self._callbacks: dict[object, Callable[[], None]] = {}

    def at_close(self, owner: object, callback: Callable[[], None]) -> None:
        assert not self.is_closed
        self._callbacks[owner] = callback

    def forget(self, owner: object) -> None:
        self._callbacks.pop(owner, None)

    def close(self) -> None:
        self.is_closed = True
        while self._callbacks:
            self._callbacks.popitem()[1]()
