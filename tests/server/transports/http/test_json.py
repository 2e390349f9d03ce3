"""The compiled JSON libraries give what Python's own would, which takes over where they differ."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferlane.core.documents import overflowed, parse
from inferlane.core.errors import InferenceError
from inferlane.server.transports.http import fields
from inferlane.server.transports.http.status import dumps
from tests.server.transports.test_codecs import damage

texts = st.text(max_size=5) | st.sampled_from(["null", "\ud800", "\u2028", "\x85"])
scalars = st.none() | st.booleans() | st.integers(-1 << 70, 1 << 70) | st.floats() | texts
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=8
)


def outcome(read, data):
    """As text, which tells 1 from 1.0 and 0.0 from -0.0, and in which NaN equals itself."""
    try:
        return repr(read(data))
    except InferenceError as error:
        return error.message


def read_slowly(data):
    return fields.checked(parse(data), dict, "the request")


@settings(max_examples=100)
@given(values, st.booleans(), st.randoms())
def test_a_document_is_read_or_refused_in_the_same_way(value, is_ascii, random):
    whole = json.dumps({"a": value}, ensure_ascii=is_ascii).encode(errors="backslashreplace")
    assert outcome(fields.document, whole) == repr({"a": value})
    for data in (damage(whole, random) for _ in range(5)):
        assert outcome(fields.document, data) == outcome(read_slowly, data)


@pytest.mark.parametrize(
    "value",
    [
        *("-0", "-0.0", "1E2", "01", "1.", "1e-999", "-NaN", "nan", "[1,]", '"\t"', r'"\x41"'),
        "9007199254740993.00000000000000000001",
        "2.2250738585072011e-308",
        "0." + "3" * 5000,
        "9" * 4300,
        "9" * 4301,
        "[" * 300 + "]" * 300,
        r'{"b": 1, "\u0062": 2}',
        '[{"b": 1, "b": 1}]',
    ],
    ids=lambda value: f"{value[:25]} {len(value)}",
)
def test_spellings_that_parsers_disagree_on(value):
    data = f'{{"a": {value}}}'.encode()
    assert outcome(fields.document, data) == outcome(read_slowly, data)


@pytest.mark.parametrize(
    ("value", "is_overflow"),
    [("Infinity", False), ("-Infinity", False), ("1e999", True), ("-1e999", True)],
)
def test_infinity_is_told_from_a_number_that_is_too_large(value, is_overflow):
    assert overflowed(fields.document(f'{{"a": {value}}}'.encode())["a"]) is is_overflow


@settings(max_examples=100)
@given(values)
def test_a_document_is_written_whole_and_in_ascii(value):
    assert repr(json.loads(dumps(value).decode("ascii"))) == repr(value)
