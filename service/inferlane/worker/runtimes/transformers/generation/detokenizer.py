"""Turns a request's tokens into text as they come, and finds its stop strings."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to
_MAX_CONTEXT = 8


class Detokenizer:
    """Gives only whole characters.

    A token's text can depend on those before it, as a leading space does. So new tokens are decoded
    after the last ones that gave text, and that text is then taken off.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt: list[int]) -> None:
        self._decode = decode
        tails = (prompt[-count:] for count in range(1, _MAX_CONTEXT + 1))
        self._context = next((tail for tail in tails if _is_whole(decode(tail))), [])
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self.rest()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        """The text of the tokens that are held back."""
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]


def _is_whole(text: str) -> bool:
    return bool(text) and _INCOMPLETE not in text


class StopFinder:
    """Holds back text that may be the start of a stop string, so that none of one is ever sent."""

    def __init__(self, stops: Sequence[str], includes_stop: bool) -> None:
        self.has_stopped = False
        self.held = ""
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self._includes_stop = includes_stop

    def add(self, text: str, *, may_stop: bool) -> str:
        """The text that is now certain."""
        text, self.held = self.held + text, ""
        found = [(text.find(stop), len(stop)) for stop in self._stops if stop in text]
        if found and may_stop:
            start, length = min(found)
            self.has_stopped = True
            return text[: start + length * self._includes_stop]
        starts = range(max(len(text) - self._longest, 0), len(text))
        certain = next((start for start in starts if self._may_begin(text[start:])), len(text))
        self.held = text[certain:]
        return text[:certain]

    def _may_begin(self, text: str) -> bool:
        return any(len(text) < len(stop) and stop.startswith(text) for stop in self._stops)
