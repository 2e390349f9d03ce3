import re
import wave

import numpy as np
import pytest

from tests.support.clients import Stream, to_arrays
from tests.support.examples import EXAMPLES, run_client
from tests.support.gates import failure
from tests.support.server import Server

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]

FOLDER = EXAMPLES / "speech_streaming"
SAID = "the weather is very nice today so we are going to the park"
RATE = 16_000


@pytest.fixture(scope="module")
def server():
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    for part in (WhisperProcessor, WhisperForConditionalGeneration):
        part.from_pretrained("openai/whisper-tiny")  # so that the download needs no patience
    with Server(FOLDER) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def speech():
    with wave.open(str(FOLDER / "sample.wav")) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)


def words(text):
    return " ".join(re.findall(r"[a-z]+", text.lower()))


def say(stream, piece, **flags):
    stream.send("whisper", {"AUDIO": piece[np.newaxis]}, **{"sequence_id": 1, **flags})
    return [texts.item().decode() for texts in to_arrays(stream.receive()).values()]


def test_the_client_prints_partial_results_and_then_what_was_said(server):
    printed = run_client("speech_streaming", FOLDER / "sample.wav", "--address", server.address)
    *partials, final = map(words, printed.splitlines())
    assert final == f"final {SAID}"
    assert partials[1].startswith("partial the weather is")
    assert len(partials[1]) < len(partials[-1])


def test_long_speech_is_settled_at_a_pause_and_nothing_is_lost(client, speech):
    padded = np.pad(speech, (0, 8 * RATE - len(speech)))
    with Stream(client) as stream:
        assert say(stream, np.zeros_like(padded), sequence_start=True) == ["", ""]
        assert say(stream, padded)[0] == ""
        assert "at most 160000 samples" in failure(say, stream, np.tile(padded, 2))[1]
        settled, partial = say(stream, padded)
        last, nothing = say(stream, padded[:0], sequence_end=True)
    assert [words(text) for text in (settled, partial, last, nothing)] == [SAID, SAID, SAID, ""]


def test_callers_that_drop_off_leave_no_audio_and_no_slot_held(server, client):
    for number in range(1, 7):
        with Stream(client) as stream:
            say(stream, np.zeros(RATE, np.float32), sequence_id=number, sequence_start=True)
        server.wait_for_log(r"a speaker left \(disconnect\), and 0 remain", number)
