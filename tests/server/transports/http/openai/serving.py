"""The models of these tests, and ways to call them."""

import contextlib
import json
import re

import openai
import pytest

from tests.support import text_models
from tests.support.server import PATIENCE
from tests.support.web import Web

TOKEN, ORIGIN = "sesame", "https://app.example.com"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
# The client calls `/v1/completions` deprecated.
OLD_ROUTE = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
HELLO = [{"role": "user", "content": "Hello"}]

# The model `flood` has a token so long that a stream of it soon fills every buffer.
LONG_TOKEN, FLOOD_CONTEXT = "x" * 16_000, 1 << 15
_LONG_TOKEN_ID = len(text_models.SPECIAL) + 256
FLOOD = {
    "model": "flood",
    "prompt": "a",
    "max_tokens": FLOOD_CONTEXT // 2,
    "temperature": 0,
    "logit_bias": {str(_LONG_TOKEN_ID): 100},
}


def write_flood(folder):
    tokenizer = text_models.byte_tokenizer(FLOOD_CONTEXT, is_encoder=False)
    tokenizer.add_tokens([LONG_TOKEN])
    text_models.write_model(folder, "AutoModelForCausalLM", "llama", tokenizer, num_hidden_layers=1)


def add_text_model(repository, name, write, config=""):
    write(repository.path / name / "1")
    (repository.path / name / "config.pbtxt").write_text(f'backend: "transformers"\n{config}')


def connect(server, token=TOKEN):
    url = f"http://{server.http_address}/v1"
    return openai.OpenAI(base_url=url, api_key=token, max_retries=0, timeout=PATIENCE)


def post(server, path, body, **headers):
    return Web(server.http_address).post(path, body, BEARER | headers)


def get(server, path):
    return Web(server.http_address).call("GET", path, headers=BEARER)


@contextlib.contextmanager
def unread(server, body, **headers):
    """A call to `/v1/completions`, on a connection that is read only on demand."""
    with Web(server.http_address).connect() as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), BEARER | headers)
        yield connection


def metric(server, name, model):
    """The sum of the model's samples."""
    page = Web(server.metrics_address).call("GET", "/metrics", headers=BEARER).body.decode()
    values = re.findall(rf'^{name}{{[^}}]*model="{model}"[^}}]*}} (\S+)', page, re.MULTILINE)
    assert values
    return sum(map(float, values))


def error_of(reply, status):
    error = reply.json()["error"]
    assert (reply.status, list(error)) == (status, ["message", "type", "param", "code"]), error
    return error


def refused(call, kind=openai.BadRequestError, **options):
    with pytest.raises(kind) as caught:
        call(**options)
    return caught.value
