import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.clients import Stream
from tests.support.examples import EXAMPLES, run_client
from tests.support.server import Server

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]

CHECKPOINT = "distilbert/distilgpt2"
STORY = "Once upon a time"


@pytest.fixture(scope="module")
def generate():
    """The tokens and the text that transformers adds to a prompt."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
    model = AutoModelForCausalLM.from_pretrained(CHECKPOINT)

    def generate(prompt, count):
        inputs = tokenizer(prompt, return_tensors="pt")
        [whole] = model.generate(**inputs, max_new_tokens=count, do_sample=False).tolist()
        tokens = [t for t in whole[inputs.input_ids.shape[1] :] if t != tokenizer.eos_token_id]
        return tokens, tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    return generate


@pytest.fixture(scope="module")
def server(generate):  # which has downloaded the weights by now
    with Server(EXAMPLES / "token_streaming") as server:
        yield server.ready()


def inputs(prompt, count):
    return {
        "PROMPT": np.array([prompt.encode()], object),
        "MAX_TOKENS": np.array([count], np.int32),
    }


@pytest.mark.parametrize(
    ("prompt", "splits_characters"), [(STORY, False), ("寿司寿司寿司寿司", True)], ids=["en", "ja"]
)
def test_the_stream_agrees_with_transformers(client, generate, prompt, splits_characters):
    with Stream(client) as stream:
        stream.send("distilgpt2", inputs(prompt, 20))
        responses = stream.collect()
    tokens, text = generate(prompt, 20)
    assert [response["TOKEN"].item() for response in responses] == tokens
    pieces = [response["TEXT"].item().decode() for response in responses]
    assert "".join(pieces) == text
    assert ("" in pieces) == splits_characters


def test_generation_stops_when_the_client_leaves(server):
    with Stream(server.client()) as stream:
        stream.send("distilgpt2", inputs("ha " * 20 + "ha", 1000))
        stream.receive()
    assert int(server.wait_for_log(r"the client left after (\d+) tokens")[1]) < 500

    with Stream(server.client()) as stream:
        stream.send("distilgpt2", inputs(STORY, 3))
        assert len(stream.collect()) == 3
    # A loop that went on would have said so again at each token.
    assert server.log.count("the client left") == 1


def test_a_prompt_that_fills_the_context_is_refused(client):
    with Stream(client) as stream:
        stream.send("distilgpt2", inputs(" a" * 1024, 1))
        with pytest.raises(InferenceServerException, match="fewer than 1024 tokens, got 1024"):
            stream.receive()


def test_the_client_prints_the_prompt_and_what_follows(server, generate):
    printed = run_client("token_streaming", STORY, "--max-tokens=8", "--address", server.address)
    assert printed == STORY + generate(STORY, 8)[1] + "\n"
