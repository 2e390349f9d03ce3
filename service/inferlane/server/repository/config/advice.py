"""The likely fix for each kind of mistake in the text of a config."""

import re
from collections import deque
from collections.abc import Collection
from typing import Any

from inferlane.core.errors import suggestion
from inferlane_protocol.model_config_pb2 import ModelConfig

# What the protocol, numpy and torch call these.
_FIELD_ALIASES = {"shape": "dims", "dims": "shape", "model_name": "name", "instances": "count"}
_VALUE_ALIASES = {
    "BYTES": "STRING",
    "STR": "STRING",
    "OBJECT": "STRING",
    "FLOAT": "FP32",
    "FLOAT16": "FP16",
    "FLOAT32": "FP32",
    "FLOAT64": "FP64",
    "HALF": "FP16",
    "DOUBLE": "FP64",
    "BFLOAT16": "BF16",
    "INT": "INT32",
    "LONG": "INT64",
    "CUDA": "GPU",
}
_LOOKALIKES = dict.fromkeys("\u2018\u2019\u201c\u201d\u201e", "a straight quote") | dict.fromkeys(
    "\u2010\u2013\u2014\u2212", "a plain minus sign"
)


def show(word: str) -> str:
    if not word:
        return "the end of the file"
    return word[:60] if is_quoted(word) else f"'{word[:60]}'"


def is_quoted(word: str) -> bool:
    return len(word) > 1 and word[0] in "\"'"


def stray_token(word: str) -> str | None:
    """What is wrong with a word that has no place anywhere in a config."""
    if re.fullmatch(r"\$\{.*\}|\{\{.*\}\}", word):
        return f"{word} is a template's placeholder; replace it with a value"
    if word in ("//", "/*"):
        return f"a comment starts with #, not {word}"
    if word in ("<<<<<<<", "======="):
        return "this line is left from a merge conflict; resolve it"
    if word in ('"', "'"):
        return "a string is missing its closing quote; it must end on the line where it starts"
    if word in _LOOKALIKES:
        return f"'{word}' is a typographic character; use {_LOOKALIKES[word]}"
    if len(word) == 1 and not word.isprintable():
        return f"there is an invisible character here (U+{ord(word):04X}); delete it"
    return None


def unknown_field(word: str, kind: Any) -> str:
    fields = kind.fields_by_name
    if word.lstrip("-").isdigit():
        return (
            f"expected a field's name, got {word}; several values go in [ ], "
            "and a number has no thousands separator"
        )
    if is_quoted(word):
        return f"expected a field's name, got {show(word)}; write names without quotes"
    if not re.match(r"\w", word):
        return f"expected a field's name, got {show(word)}"
    problem = f"unknown field {show(word)}"
    if kind.GetOptions().map_entry:
        return f"{problem}; write each entry as {_entry(kind)}"
    if (meant := _FIELD_ALIASES.get(word, word.removesuffix("s"))) in fields:
        return f"{problem}; did you mean '{meant}'?"
    if (path := _path_to_field(word)) is not None:
        nested = " { ".join(path) + " { ... }" + " }" * (len(path) - 1)
        return f"{problem}; it belongs {f'inside {nested}' if path else 'at the top level'}"
    return problem + (suggestion(word, fields) or f"; the fields here are {', '.join(fields)}")


def not_a_block(word: str, field: Any) -> str:
    problem = f"expected '{{' after {field.name}, got {show(word)}"
    kind = field.message_type
    if word == "-":
        return f"{problem}; this looks like YAML, but a list is written [ {{ ... }}, {{ ... }} ]"
    if word == "[" and field.name != "reshape":
        return f"{problem}; it is one block and not a list, so leave out the [ ]"
    if field.name == "dynamic_batching":
        return f"{problem}; dynamic_batching {{ }} turns it on, and leaving it out turns it off"
    if kind.GetOptions().map_entry:
        return f"{problem}; write each entry as {_entry(kind)}"
    return f"{problem}; write {field.name} {{ {_sample(kind.fields[0])} }}"


def bad_value(word: str, field: Any) -> str:
    if field.enum_type:
        return f"unknown value {word[:60]}{_nearest_value(word, field.enum_type.values_by_name)}"
    got = f"got {show(word)}"
    if field.cpp_type == field.CPPTYPE_STRING:
        if is_quoted(word):
            return f"{field.name} has a bad escape in {show(word)}; write a backslash as \\\\"
        return f'{field.name} must be text, {got}; put it in quotes, as in {field.name}: "..."'
    if field.cpp_type == field.CPPTYPE_BOOL:
        return f"{field.name} must be true or false, in lower case and without quotes, {got}"
    if re.fullmatch(r"-?[1-9][0-9]*", word):
        return f"{word[:60]} is out of range for {field.name}"
    if field.name in ("dims", "shape"):
        return (
            f"{field.name} must be whole numbers, {got}; "
            f"write {field.name}: [ -1, 3 ], where -1 stands for any size"
        )
    unquoted = " without quotes" if is_quoted(word) else ""
    whole = "" if field.cpp_type in (field.CPPTYPE_FLOAT, field.CPPTYPE_DOUBLE) else "whole "
    return f"{field.name} must be a {whole}number{unquoted}, {got}"


def _nearest_value(word: str, values: Collection[str]) -> str:
    bare = word.strip("\"'").rpartition(".")[2].upper().rstrip("_")
    bare = bare.removeprefix("TYPE_").removeprefix("KIND_")
    for value in values:
        if value == bare or value.partition("_")[2] == _VALUE_ALIASES.get(bare, bare):
            return f"; did you mean {value}{', without quotes' if is_quoted(word) else ''}?"
    usable = [value for value in values if value != "TYPE_INVALID"]
    return suggestion(word, usable) or f"; use one of {', '.join(usable)}"


def _path_to_field(name: str) -> tuple[str, ...] | None:
    """The shortest path from the top level to a block that has this field."""
    pending: deque[tuple[tuple[str, ...], Any]] = deque([((), ModelConfig.DESCRIPTOR)])
    while pending:
        path, kind = pending.popleft()
        if name in kind.fields_by_name:
            return path
        pending += (((*path, f.name), f.message_type) for f in kind.fields if f.message_type)
    return None


def _entry(kind: Any) -> str:
    return f"{{ {' '.join(map(_sample, kind.fields))} }}"


def _sample(field: Any) -> str:
    if kind := field.message_type:
        return f"{field.name} {{ {_sample(kind.fields[0]) if kind.fields else '...'} }}"
    value = '"..."' if field.cpp_type == field.CPPTYPE_STRING else "..."
    return f"{field.name}: [ {value} ]" if field.is_repeated else f"{field.name}: {value}"
