"""Finds every mistake in a config's text, by leaving out each bad field and reading again."""

import re
from dataclasses import replace
from typing import NamedTuple

from inferlane.repository.config_file import ConfigFile
from inferlane.repository.config_outline import FieldPath, Outline, Token, tokens

_CLOSERS = {"{": "}", "<": ">", "[": "]"}
_NAME = re.compile(r"[A-Za-z_]\w*")
_MAX_MISTAKES = 100


class Slip(NamedTuple):
    line: int
    problem: str
    field: FieldPath  # as it was probably meant


def mend(file: ConfigFile) -> tuple[ConfigFile, list[Slip]]:
    """The rest of the file, on the same lines. After a lost bracket or quote, it still has that."""
    slips: list[Slip] = []
    while len(slips) < _MAX_MISTAKES and (mistake := (outline := Outline(file.text)).mistake):
        words = list(tokens(file.text))
        start, block = outline.last_field
        end = _end_of_field(words, start) if _end_of_group(words, 0, whole=True) else None
        if end is None or outline.taken > end:
            break
        meant = re.search(r"did you mean '(\w+)'", str(mistake))
        slips.append(
            Slip(mistake.line, str(mistake), (*block, meant[1] if meant else words[start].text))
        )
        lines = [""] * words[-1].line
        for word in words[:start] + words[end:]:
            lines[word.line - 1] += word.text + " "
        file = replace(file, text="\n".join(lines))
    return file, slips


def _end_of_field(words: list[Token], start: int) -> int | None:
    def text(index: int) -> str:
        return words[index].text if index < len(words) else ""

    has_separator = text(start + 1) in (":", "=")
    value = start + 1 + has_separator
    if not _NAME.fullmatch(text(start)) or text(value) in ("", *_CLOSERS.values()):
        return None
    end = _end_of_group(words, value) if has_separator or text(value) in _CLOSERS else None
    if end and text(end) in (",", ";"):
        end += 1
    is_clean = end and (text(end) in ("", "}", ">") or _NAME.fullmatch(text(end)))
    return end if is_clean else None


def _end_of_group(words: list[Token], start: int, *, whole: bool = False) -> int | None:
    """After one word or bracketed group, or after them all. None if the brackets do not pair."""
    due: list[str] = []
    for index in range(start, len(words)):
        word = words[index].text
        if word in _CLOSERS:
            due.append(_CLOSERS[word])
        elif word in ("'", '"') or (word in _CLOSERS.values() and (not due or due.pop() != word)):
            return None
        if not due and not whole:
            return index + 1
    return None if due else len(words)
