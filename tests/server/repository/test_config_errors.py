"""A mistake in a config is reported with its file, its line and the likely fix."""

import codecs
import re

import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st

from inferlane.server.repository.config.outline import Outline, tokens
from inferlane_protocol.model_config_pb2 import ModelConfig
from tests.support.clients import floats, infer

FLAGS = ("--exit-on-error=false",)
GOOD = """\
backend: "python"
max_batch_size: 8
input [
  {
    name: "X"
    data_type: TYPE_FP32
    dims: [ -1 ]
  },
  { name: "Z" data_type: TYPE_INT32 dims: [ 3, 4 ] optional: true }
]
output [ { name: "Y" data_type: TYPE_FP32 dims: [ -1 ] } ]
instance_group [ { count: 1 kind: KIND_CPU } ]
dynamic_batching { max_queue_delay_microseconds: 100 }
parameters { key: "a" value { string_value: "b" } }
"""
BATCHING = "dynamic_batching { max_queue_delay_microseconds: 100 }"

# What is replaced, by what, the line that is blamed and a part of the message.
MISTAKES = {
    "equals": (": 8", " = 8", 2, "colon in place of '='"),
    "no_colon": (": 8", " 8", 2, "expected ':'"),
    "no_value": (": 8", ":", 2, "max_batch_size has no value"),
    "quoted_number": (": 8", ': "8"', 2, "whole number without quotes"),
    "huge_number": (": 8", ": 99999999999", 2, "out of range for max_batch_size"),
    "placeholder": (": 8", ": ${batch}", 2, "${batch} is a template's placeholder"),
    "slashes": (": 8", ": 8 // rows", 2, "a comment starts with #"),
    "twice": (": 8", ": 8\nmax_batch_size: 4", 3, "already given on line 2"),
    "camel_case": ("max_batch_size", "maxBatchSize", 2, "did you mean 'max_batch_size'?"),
    "quoted_name": ("max_batch_size", '"max_batch_size"', 2, "write names without quotes"),
    "invisible": ("max_batch_size", "\u200bmax_batch_size", 2, "(U+200B)"),
    "conflict": ("max_batch_size", "<<<<<<< HEAD\nmax_batch_size", 2, "merge conflict"),
    "unquoted_text": ('"python"', "python", 1, "put it in quotes"),
    "curly_quotes": ('"python"', "\u201cpython\u201d", 1, "use a straight quote"),
    "open_quote": ('"python"', '"python', 1, "missing its closing quote"),
    "plural": ("input [", "inputs [", 3, "did you mean 'input'?"),
    "shape": ("dims: [ 3", "shape: [ 3", 9, "did you mean 'dims'?"),
    "protocol_type": ("TYPE_FP32", "BYTES", 6, "did you mean TYPE_STRING?"),
    "numpy_type": ("TYPE_FP32", "np.float32", 6, "did you mean TYPE_FP32?"),
    "torch_type": ("TYPE_INT32", "TYPE_LONG", 9, "did you mean TYPE_INT64?"),
    "quoted_type": ("TYPE_FP32", '"TYPE_FP32"', 6, "TYPE_FP32, without quotes?"),
    "cuda": ("KIND_CPU", "cuda", 12, "did you mean KIND_GPU?"),
    "none_for_any": ("[ -1 ]", "[ None ]", 7, "-1 stands for any size"),
    "dash_for_minus": ("[ -1 ]", "[ \u20131 ]", 7, "use a plain minus sign"),
    "bare_list": ("[ 3, 4 ]", "3, 4", 9, "several values go in [ ]"),
    "yes": ("true", "yes", 9, "must be true or false"),
    "no_comma": ("  },", "  }", 9, "items need commas"),
    "last_comma": ("true }", "true },", 9, "may not end with a comma"),
    "open_list": ("}\n]", "}", 10, "the '[' on line 3 is never closed"),
    "open_item": ("  },", "", 9, "the '{' on line 4 is never closed"),
    "open_block": ("100 }", "100", 14, "the '{' on line 13 is never closed"),
    "extra_brace": ("100 }", "100 } }", 13, "closes nothing"),
    "extra_bracket": ("[ -1 ]", "-1 ]", 7, "this ']' closes nothing"),
    "merged_items": ("  },\n  {", "", 8, "give each input its own { }"),
    "too_high": (BATCHING, "decoupled: true", 13, "inside model_transaction_policy { ... }"),
    "too_deep": ("count: 1", "max_batch_size: 1", 12, "belongs at the top level"),
    "switch": (BATCHING, "dynamic_batching: true", 13, "dynamic_batching { } turns it on"),
    "two_schedulers": ("100 }", "100 }\nsequence_batching {}", 14, "cannot go with dynamic"),
    "bare_value": ('{ string_value: "b" }', ': "b"', 14, 'value { string_value: "..." }'),
    "dictionary": ('key: "a"', 'a: "b"', 14, 'write each entry as { key: "..."'),
    "backslashes": ('"b"', r'"C:\users"', 14, r"write a backslash as \\"),
    "inner_quotes": ('"b"', '"{"k": 1}"', 14, r'write " as \"'),
    "json": (GOOD, '{"backend": "python"}', 1, "looks like JSON"),
    "yaml": (GOOD, 'input:\n  - name: "X"', 2, "looks like YAML"),
    "lfs": (GOOD, "version https://git-lfs.github.com/spec/v1", 1, "git lfs pull"),
    # These parse.
    "other_name": (": 8", ': 8\nname: "other"', 3, "its folder is 'other_name'"),
    "no_type": ("data_type: TYPE_INT32", "", 9, "input 'Z' needs a data_type"),
    "zero_size": ("[ -1 ]", "[ 0 ]", 7, "1 or more, or -1"),
    "same_name": ('"Z"', '"X"', 9, "input 'X' is declared twice"),
    "bad_reshape": ("optional: true", "\nreshape { shape: [ 5 ] }", 10, "cannot be reshaped"),
    "preferred": ("100 }", "100\npreferred_batch_size: [ 9 ] }", 14, "which is 8"),
    "tensorrt": ('"python"', '"tensorrt"', 1, "backend 'tensorrt' is not supported"),
    "capital": ('"python"', '"Python"', 1, "did you mean 'python'?"),
    "sequences": (BATCHING, "sequence_batching { state {} }", 13, "a state needs an input_name"),
    "setting": ('"a"', '"inferlane.max_queue_bytes"', 14, "a whole number above 0, got 'b'"),
}
SAVED_AS = {
    "windows": codecs.BOM_UTF8 + GOOD.replace("\n", "\r\n").encode(),
    "powershell": GOOD.encode("utf-16"),
    "latin1_comment": f"# café\n{GOOD}".encode("latin-1"),
}
UNUSED = """\
runtime: "model.py"
optimization { cuda { graphs: true } }
parameters { key: "inferlane.max_queue_byte" value { string_value: "1" } }
"""


def build(repository):
    def add(name, data):
        (repository.add(name).parent / "config.pbtxt").write_bytes(data)

    for name, (old, new, _, _) in MISTAKES.items():
        add(name, GOOD.replace(old, new, 1).encode())
    for name, data in SAVED_AS.items():
        add(name, data)
    add("latin1_value", GOOD.replace('"b"', '"café"').encode("latin-1"))
    add("unused", (GOOD + UNUSED).encode())
    plan = repository.add("plan", config=None)
    (plan / "model.py").rename(plan / "model.plan")


@pytest.fixture(scope="module")
def reasons(server):
    return {m.name: m.reason for m in server.client().get_model_repository_index().models}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_shown_with_its_line_and_a_fix(server, reasons, name):
    _, _, line, advice = MISTAKES[name]
    file = server.repository.path / name / "config.pbtxt"
    message, quoted = reasons[name].split("\n")
    assert message.startswith(f"{file}:{line}: ")
    assert advice in message
    assert quoted.strip() == file.read_text("utf-8").split("\n")[line - 1].strip()
    assert f"[{name}] failed to load: {message}" in server.log


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_config_loads_however_an_editor_saved_it(client, name):
    assert infer(client, name, {"X": floats([1])})["Y"].item() == 2


def test_a_value_in_another_encoding_is_not_guessed_at(reasons):
    assert reasons["latin1_value"].endswith(":14: not UTF-8 text; save the file as UTF-8")


def test_an_unsupported_backend_is_known_by_its_file(reasons):
    assert "backend 'tensorrt' is not supported" in reasons["plan"]


def test_fields_without_effect_are_named_and_the_model_is_served(server, client):
    assert sorted(re.findall(r"WARNING \[unused\] \S+pbtxt:(.*)", server.log)) == [
        "15: runtime is not supported and has no effect",
        "16: optimization.cuda is not supported and has no effect",
        "17: parameter inferlane.max_queue_byte is unknown; "
        "did you mean 'inferlane.max_queue_bytes'?",
    ]
    assert client.is_model_ready("unused")


WORDS = [token.text for token in tokens(GOOD)]
EDITS = st.tuples(
    st.integers(0, len(WORDS) - 1),
    st.sampled_from(["", *":;,<>[]{}", "0", "'q'", *WORDS]),
    st.booleans(),
)


@settings(max_examples=400)
@given(st.lists(EDITS, max_size=2))
def test_the_outline_finds_a_mistake_exactly_when_protobuf_does(edits):
    words = list(WORDS)
    for place, word, replaces in edits:
        words[place] = word if replaces else f"{word} {words[place]}"
    text = " ".join(words)
    try:
        text_format.Parse(text, ModelConfig())
    except text_format.ParseError:
        assert Outline(text).mistake
    else:
        assert not Outline(text).mistake
