import itertools
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferlane.ipc import messages as m
from inferlane.ipc.framing import Decoder, encode

ids = st.integers(0, 2**64)
texts = st.text(st.characters(), max_size=8)  # lone surrogates too
payloads = st.binary(max_size=40) | st.tuples(ids, ids, ids) | ids
tensors = st.tuples(texts, st.just("FP32"), st.tuples(ids), payloads, st.booleans())
parameters = st.dictionaries(texts, st.booleans() | st.integers() | texts, max_size=2)
times = st.none() | st.tuples(*[st.floats(allow_nan=False)] * 4)
messages = st.one_of(
    st.builds(m.Cancel, ids),
    st.builds(m.Release, ids),
    st.builds(m.Log, texts, ids, texts),
    st.builds(
        m.Reply, ids, st.lists(tensors, max_size=2), parameters, st.none(), st.booleans(), times
    ),
)


def typed(items):
    """Named tuples of different types compare equal."""
    return [(type(item), item) for item in items]


@given(st.lists(st.lists(messages, max_size=3), max_size=4), st.lists(st.integers(0, 400)))
def test_messages_survive_being_split_anywhere(frames, cuts):
    data, decoder, decoded = b"".join(map(encode, frames)), Decoder(), []
    for start, end in itertools.pairwise([0, *sorted(cuts), None]):
        decoded += decoder.feed(memoryview(data)[start:end])
    assert typed(decoded) == typed(itertools.chain(*frames))


@pytest.mark.parametrize("kind", get_args(m.Message), ids=lambda kind: kind.__name__)
def test_each_kind_of_message_keeps_its_type(kind):
    message = kind(*range(len(kind._fields)))
    assert typed(Decoder().feed(encode([message]))) == typed([message])


def test_a_frame_comes_out_with_its_last_byte():
    data, decoder = encode([m.Cancel(1), m.Done(2)]), Decoder()
    assert [len(decoder.feed(bytes([byte]))) for byte in data] == [0] * (len(data) - 1) + [2]
