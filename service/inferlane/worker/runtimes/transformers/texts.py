"""Keeps the cost of tokenizing a text in proportion to what the model can read of it."""

from typing import Any

from inferlane.core.errors import invalid

_CHARACTERS_PER_TOKEN = 32  # far above what is usual, so most texts are tokenized only once
# Tokenizing a million characters takes a second, in which the lane serves nobody else.
_MAX_SEARCHED = 1 << 20


def shorten(tokenizer: Any, text: str, max_tokens: int, side: str = "right") -> str:
    """The whole text, or a part that has well over `max_tokens` tokens. `side` is what is cut.

    Raises InferenceError for a very long text with hardly any tokens, such as one endless word.
    """
    size = _CHARACTERS_PER_TOKEN * max_tokens
    while size < len(text):
        part = text[:size] if side == "right" else text[-size:]
        if len(tokenizer(part)["input_ids"]) > 2 * max_tokens:
            return part
        if size >= _MAX_SEARCHED:
            raise invalid(
                f"a text has {len(text)} characters, and {size} of them hold hardly any words; "
                f"send at most {size} characters of such a text"
            )
        size *= 4
    return text
