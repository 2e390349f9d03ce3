"""Finds every mistake in a config's text, by leaving out each bad field and reading again."""

import re
from dataclasses import replace
from typing import NamedTuple

from inferlane.server.repository.config.file import ConfigFile
from inferlane.server.repository.config.outline import CLOSERS, FieldPath, Outline, Token, tokens

_NAME = re.compile(r"[A-Za-z_]\w*")
_MAX_MISTAKES = 100


class SyntaxMistake(NamedTuple):
    line: int
    problem: str
    field: FieldPath  # with its name corrected, if it was misspelt


def drop_bad_fields(file: ConfigFile) -> tuple[ConfigFile, list[SyntaxMistake]]:
    """Keeps the line numbers. Gives up at an unpaired bracket or quote, which stays in the text."""
    mistakes: list[SyntaxMistake] = []
    while len(mistakes) < _MAX_MISTAKES and (mistake := (outline := Outline(file.text)).mistake):
        words = list(tokens(file.text))
        start, block = outline.last_field
        end = _end_of_field(words, start) if _end_of_group(words, 0, whole=True) else None
        if end is None or outline.taken > end:
            break
        meant = re.search(r"did you mean '(\w+)'", str(mistake))
        name = meant[1] if meant else words[start].text
        mistakes.append(SyntaxMistake(mistake.line, str(mistake), (*block, name)))
        lines = [""] * words[-1].line
        for word in words[:start] + words[end:]:
            lines[word.line - 1] += word.text + " "
        file = replace(file, text="\n".join(lines))
    return file, mistakes


def _end_of_field(words: list[Token], start: int) -> int | None:
    def text(index: int) -> str:
        return words[index].text if index < len(words) else ""

    has_separator = text(start + 1) in (":", "=")
    value = start + 1 + has_separator
    if not _NAME.fullmatch(text(start)) or text(value) in ("", *CLOSERS.values()):
        return None
    end = _end_of_group(words, value) if has_separator or text(value) in CLOSERS else None
    if end and text(end) in (",", ";"):
        end += 1
    is_clean = end and (text(end) in ("", "}", ">") or _NAME.fullmatch(text(end)))
    return end if is_clean else None


def _end_of_group(words: list[Token], start: int, *, whole: bool = False) -> int | None:
    """After one word or bracketed group, or after them all. None if the brackets do not pair."""
    due: list[str] = []
    for index in range(start, len(words)):
        word = words[index].text
        if word in CLOSERS:
            due.append(CLOSERS[word])
        elif word in ("'", '"') or (word in CLOSERS.values() and (not due or due.pop() != word)):
            return None
        if not due and not whole:
            return index + 1
    return None if due else len(words)
