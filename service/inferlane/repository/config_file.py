"""Reads `config.pbtxt`, and points at the line of a mistake in it."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from inferlane.core.errors import ConfigError, LoadError, suggestion
from inferlane_protocol.model_config_pb2 import ModelConfig

CONFIG_NAME = "config.pbtxt"

_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[\w.+-]+|\S""")
_UNKNOWN_FIELD = re.compile(r'Message type "([\w.]+)" has no field named "(.*?)"\.?$')
_UNKNOWN_VALUE = re.compile(r'Enum type "([\w.]+)" has no value named (.*?)\.?$')
_REPEATED_FIELD = re.compile(r'should not have multiple "(\w+)" fields')
_TYPE_ALIASES = {
    "BYTES": "STRING",
    "STR": "STRING",
    "FLOAT": "FP32",
    "FLOAT16": "FP16",
    "FLOAT32": "FP32",
    "FLOAT64": "FP64",
    "DOUBLE": "FP64",
    "BFLOAT16": "BF16",
}


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    text: str  # empty if there is no file

    @classmethod
    def read(cls, folder: Path) -> "ConfigFile":
        path = folder / CONFIG_NAME
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            if path.is_symlink():
                raise LoadError(f"{path} is a link to a file that does not exist") from None
            return cls(path, "")
        except OSError as error:
            raise LoadError(f"cannot read {path}: {error.strerror}") from None
        return cls(path, re.sub(r"\r\n?", "\n", _decode(path, data)))

    def parse(self) -> ModelConfig:
        try:
            return text_format.Parse(self.text, ModelConfig())
        except text_format.ParseError as error:
            raise LoadError(self._explain(error)) from None
        except RecursionError:
            raise LoadError(f"{self.path}: the config is nested too deeply") from None

    def locate(self, error: ConfigError) -> LoadError:
        """The same error, at the line of the nearest field that the file has."""
        lines = dict(reversed(list(_field_lines(self.text))))
        path = error.path
        while path and path not in lines:
            path = path[:-1]
        return LoadError(self._at(lines.get(path), str(error)))

    def _explain(self, error: text_format.ParseError) -> str:
        line = error.GetLine()
        # Its text is "line:column : 'the line': problem", with either prefix optional.
        problem = re.sub(r"^\d+(:\d+)? : ('.*?': )?", "", str(error), flags=re.DOTALL)
        pool = ModelConfig.DESCRIPTOR.file.pool
        if found := _UNKNOWN_FIELD.search(problem):
            fields = pool.FindMessageTypeByName(found[1]).fields_by_name
            problem = f"unknown field '{found[2]}'{_field_advice(found[2], fields)}"
        elif found := _UNKNOWN_VALUE.search(problem):
            values = pool.FindEnumTypeByName(found[1]).values_by_name
            problem = f"unknown value {found[2]}{_value_advice(found[2], values)}"
        elif found := _REPEATED_FIELD.search(problem):
            problem = f"'{found[1]}' is given twice; keep one"
        else:
            problem = problem.rstrip(".") + _syntax_advice(self.text, problem)
        return self._at(line, problem)

    def _at(self, line: int | None, problem: str) -> str:
        lines = self.text.split("\n")
        if not line or line > len(lines):
            return f"{self.path}: {problem}"
        return f"{self.path}:{line}: {problem}\n    {lines[line - 1].strip()[:200]}"


def _decode(path: Path, data: bytes) -> str:
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        # Triton reads bytes, so a comment may be in any encoding.
        text = data.decode("utf-8-sig", "surrogateescape")
        for token, line in _tokens(text):
            if re.search("[\udc80-\udcff]", token):
                raise LoadError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from error
        return data.decode("utf-8-sig", "replace")


def _field_advice(word: str, fields: Any) -> str:
    if advice := suggestion(word, fields):
        return advice
    if word in ModelConfig.DESCRIPTOR.fields_by_name:
        return "; it belongs at the top level, so a closing bracket may be missing before it"
    return f"; the fields here are {', '.join(fields)}"


def _value_advice(word: str, values: Any) -> str:
    bare = word.strip("\"'").upper().removeprefix("TYPE_")
    for value in values:
        if value == bare or value.partition("_")[2] == _TYPE_ALIASES.get(bare, bare):
            unquote = ", without quotes" if word[0] in "\"'" else ""
            return f"; did you mean {value}{unquote}?"
    return suggestion(word, values) or f"; use one of {', '.join(values)}"


def _syntax_advice(text: str, problem: str) -> str:
    if text.lstrip().startswith("{"):
        return "; this looks like JSON, but the file must be in protobuf text format"
    opened: list[tuple[str, int]] = []
    closers = {"}": "{", "]": "[", ">": "<"}
    for token, line in _tokens(text):
        if token in closers.values():
            opened.append((token, line))
        elif token in closers:
            if not opened:
                return f"; the '{token}' on line {line} closes nothing"
            if opened[-1][0] != closers[token]:
                break
            opened.pop()
    if opened:
        return f"; the '{opened[-1][0]}' on line {opened[-1][1]} is never closed"
    if "Expected string" in problem:
        return '; put text between straight quotes, as in name: "x"'
    if 'Expected ","' in problem:
        return "; separate the items of a list with commas"
    if re.search(r",\s*\]", text):
        return "; a list may not end with a comma"
    if "integer" in problem:
        return "; write a whole number without quotes"
    return ""


def _tokens(text: str) -> Iterator[tuple[str, int]]:
    for number, line in enumerate(text.split("\n"), start=1):
        yield from ((token, number) for token in _TOKEN.findall(line) if token[0] != "#")


def _field_lines(text: str) -> Iterator[tuple[tuple[str | int, ...], int]]:
    """The path and line of every field in a text that parses. Protobuf's parser keeps neither."""
    tokens = _tokens(text)

    def message(path: tuple[str | int, ...], kind: Any) -> Iterator[Any]:
        counts: dict[str, int] = {}
        field: Any = None
        for token, line in tokens:
            if token in ("}", ">"):
                return
            if token in ("{", "<"):
                inner = (*path, field.name)
                if field.is_repeated:
                    counts[field.name] = counts.get(field.name, -1) + 1
                    inner = (*inner, counts[field.name])
                    yield inner, line
                yield from message(inner, field.message_type)
            elif token in kind.fields_by_name:
                field = kind.fields_by_name[token]
                yield (*path, token), line
            elif field is not None and field.name == "key" and token[0] in "\"'":
                yield (*path[:-1], token[1:-1]), line  # a map's entry, by its key

    return message((), ModelConfig.DESCRIPTOR)
