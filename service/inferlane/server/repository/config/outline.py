"""Scans the text of a config for the line of each field, and for a clear syntax error.

Protobuf's parser alone decides whether a config is valid, but it keeps no line numbers and says
little about what it expected.
"""

import re
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from google.protobuf import text_format
from google.protobuf.message_factory import GetMessageClass

from inferlane.server.repository.config import advice
from inferlane_protocol.model_config_pb2 import ModelConfig

FieldPath = tuple[str | int, ...]

_TOKEN = re.compile(
    r"""\#.* | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | [\w.+-]+
    | \$\{\w*\} | \{\{\s*\w+\s*\}\} | /[/*] | <{7} | ={7} | \S""",
    re.VERBOSE,
)
CLOSERS = {"{": "}", "<": ">", "[": "]"}
_TOP_LEVEL = ModelConfig.DESCRIPTOR.fields_by_name


class Token(NamedTuple):
    text: str  # empty at the end of the file
    line: int


class Mistake(Exception):
    def __init__(self, token: Token, problem: str) -> None:
        super().__init__(advice.stray_token(token.text) or problem)
        self.line = token.line


def tokens(text: str) -> Iterator[Token]:
    for number, line in enumerate(text.split("\n"), start=1):
        yield from (Token(word, number) for word in _TOKEN.findall(line) if word[0] != "#")


class Outline:
    """The line of each field, up to the first mistake if there is one."""

    def __init__(self, text: str) -> None:
        self.lines: dict[FieldPath, int] = {}
        self.mistake: Mistake | None = None
        self._rest = deque(tokens(text))
        self._count = len(self._rest)
        # The field being read: the index of its name's token, and the path of its block.
        self.last_field: tuple[int, FieldPath] = (0, ())
        self._end = Token("", self._rest[-1].line if self._rest else 1)
        self._previous = self._last = self._end  # the two tokens that were taken last
        counts = Counter(token.text for token in self._rest)
        self._lacks_a_brace = counts["{"] > counts["}"]
        try:
            self._block(ModelConfig.DESCRIPTOR, (), None)
        except Mistake as mistake:
            self.mistake = mistake

    @property
    def taken(self) -> int:
        """How many tokens were read."""
        return self._count - len(self._rest)

    def _block(self, kind: Any, path: FieldPath, opener: Token | None) -> None:
        closer = CLOSERS[opener.text] if opener else ""
        counts: Counter[str] = Counter()
        given: dict[str, Token] = {}
        while (name := self._take()).text != closer:
            self.last_field = (self.taken - 1, path)
            if (field := kind.fields_by_name.get(name.text)) is None:
                raise self._not_a_field(name, kind, opener)
            slot = field.containing_oneof.name if field.containing_oneof else field.name
            if earlier := given.get(slot):
                raise Mistake(name, self._conflict(name, earlier, path))
            self.lines.setdefault((*path, field.name), name.line)
            self._separator(field)
            if field.is_repeated:
                for _ in self._items():
                    self._value(field, (*path, field.name, counts[field.name]))
                    counts[field.name] += 1
            elif self._value(field, (*path, field.name)):
                given[slot] = name
            if not self._skip(","):
                self._skip(";")

    def _separator(self, field: Any) -> None:
        found = self._peek()
        if found.text == "=":
            raise Mistake(found, f"write '{field.name}:', with a colon in place of '='")
        if not self._skip(":") and not field.message_type:
            raise Mistake(self._last, f"expected ':' and a value after {field.name}")

    def _items(self) -> Iterator[None]:
        """Yields each time that a repeated field's next value is due."""
        if not self._skip("["):
            yield
            return
        opener = self._last
        if self._skip("]"):
            return
        while True:
            yield
            if self._skip("]"):
                return
            if not self._skip(","):
                raise self._not_a_comma(opener)
            if self._peek().text == "]":
                raise Mistake(self._last, "a list may not end with a comma; remove it")

    def _value(self, field: Any, path: FieldPath) -> bool:
        """Returns whether the field is now set. To protobuf, a default value leaves it unset."""
        before, first = self._last, self._take()
        self.lines.setdefault(path, first.line)
        if field.message_type:
            if first.text not in ("{", "<"):
                blamed = first if first.text == "-" else first._replace(line=before.line)
                raise Mistake(blamed, advice.not_a_block(first.text, field))
            self._block(field.message_type, path, first)
            return True
        text = first.text
        if before.text == ":" and (not text or text in field.containing_type.fields_by_name):
            raise Mistake(before, f"{field.name} has no value")
        while advice.is_quoted(text) and advice.is_quoted(self._peek().text):
            text += " " + self._take().text
        holder = GetMessageClass(field.containing_type)()
        try:
            text_format.Parse(f"{field.name}: {text}", holder)
        except (text_format.ParseError, ValueError):
            raise Mistake(first, advice.bad_value(first.text, field)) from None
        if field.name == "key":
            self.lines.setdefault((*path[:-2], getattr(holder, field.name)), first.line)
        return bool(holder.ListFields())

    def _not_a_field(self, name: Token, kind: Any, opener: Token | None) -> Mistake:
        word = name.text
        if opener and (not word or (word == "]" and self._lacks_a_brace)):
            return Mistake(name, _unclosed(opener))
        if word in CLOSERS.values():
            return Mistake(name, f"this '{word}' closes nothing; remove it")
        if opener and self._lacks_a_brace and (word == "{" or word in _TOP_LEVEL):
            return Mistake(name, f"{advice.show(word)} cannot come here: {_unclosed(opener)}")
        if word == "{" and not self.lines:
            return Mistake(name, "this looks like JSON, but it must be in protobuf text format")
        if word == "{":
            return Mistake(name, "this '{' follows no field's name; several blocks go in [ ]")
        before = self._previous.text
        if advice.is_quoted(before) and word == ":":
            return Mistake(name, advice.unknown_field(before, kind))
        if advice.is_quoted(before) and self._peek().text[:1] in ("'", '"'):
            return Mistake(name, f'the string ends before {advice.show(word)}; write " as \\"')
        return Mistake(name, advice.unknown_field(word, kind))

    def _not_a_comma(self, opener: Token) -> Mistake:
        found = self._peek()
        if found.text == "}" and self._last.text == "}":
            return Mistake(found, f"this '}}' is one too many, or {_unclosed(opener)}")
        if not found.text or re.match(r"[a-z}]", found.text):
            return Mistake(found, _unclosed(opener))
        problem = f"expected ',' before {advice.show(found.text)}; a list's items need commas"
        return Mistake(found, problem)

    @staticmethod
    def _conflict(name: Token, earlier: Token, path: FieldPath) -> str:
        if name.text != earlier.text:
            return f"{name.text} cannot go with {earlier.text} on line {earlier.line}; keep one"
        fix = "keep one"
        if path and isinstance(path[-1], int):
            fix += f", or give each {path[-2]} its own {{ }}"
        return f"'{name.text}' is already given on line {earlier.line}; {fix}"

    def _peek(self) -> Token:
        return self._rest[0] if self._rest else self._end

    def _take(self) -> Token:
        self._previous, self._last = self._last, self._rest.popleft() if self._rest else self._end
        return self._last

    def _skip(self, text: str) -> bool:
        return self._peek().text == text and bool(self._take())


def _unclosed(opener: Token) -> str:
    return f"the '{opener.text}' on line {opener.line} is never closed"
