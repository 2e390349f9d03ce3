"""Scripts in the styles of LitServe's documentation, and hosted models as parts of others."""

import json
from ast import literal_eval
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest

from inferlane_client import ModelError, RemoteModel
from tests.support.clients import Stream, infer, infer_later
from tests.support.models import inp, out, step
from tests.support.web import tensor
from tests.worker.runtimes.hosted.calling import http, lists, parsed, whole
from tests.worker.runtimes.hosted.scripts import add_script, script

pytestmark = pytest.mark.slow

TYPED = """\
from __future__ import annotations

import asyncio, datetime, multiprocessing
from typing import TYPE_CHECKING

import litserve as ls
from fastapi import Depends, HTTPException, UploadFile
from fastapi.responses import FileResponse, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel

from starter import start

if TYPE_CHECKING:
    from typing import Mapping


class Item(BaseModel):
    price: float


class Order(BaseModel):
    items: list[Item]
    day: datetime.date


def doubled(item):
    return Item(price=item.price * 2)


class Orders(ls.LitAPI):
    def setup(self, device):
        self.pool = multiprocessing.get_context("spawn").Pool(1)

    def decode_request(self, request: Order) -> Mapping:
        return request

    def predict(self, order):
        items = asyncio.run(asyncio.to_thread(self.pool.map, doubled, order.items))
        return [{"price": item.price + order.day.day, "cost": 1} for item in items]

    def encode_response(self, output) -> list[Item]:
        return output


class Files(ls.LitAPI):
    def authorize(self, key: HTTPAuthorizationCredentials = Depends(HTTPBearer())):
        if key.credentials != "sesame":
            raise HTTPException(401, "Bad token")

    def decode_request(self, request: UploadFile):
        return request.file.read()

    def predict(self, content):
        return content

    def encode_response(self, output):
        if output == b"source":
            return FileResponse(__file__, media_type="text/x-python")
        return StreamingResponse(iter([output[::-1], b"!"]), media_type="audio/wav")


if __name__ == "__main__":
    start([Orders(api_path="/orders"), Files(api_path="/files")])
"""
STARTER = """
import litserve

def start(apis):
    litserve.LitServer(apis, accelerator="cpu").run(host="127.0.0.1", generate_client_file=False)
"""
SPECS = """
from litserve.specs.base import LitSpec
from litserve.specs.openai import ChatMessage


class Tools(ls.LitAPI):
    async def predict(self, request):
        yield request.tools[0].function.name

    async def encode_response(self, names):
        async for name in names:
            call = {"id": "c1", "function": {"name": name, "arguments": "{}"}}
            yield ChatMessage(role="assistant", content="", tool_calls=[call])


class Batched(ls.LitAPI):
    def predict(self, requests):
        for _ in range(2):
            yield [f"{r.messages[0].content}/{len(requests)} " for r in requests]

    def encode_response(self, batches):
        for texts in batches:
            yield [{"role": "assistant", "content": text, "total_tokens": 1} for text in texts]


class Query(BaseModel):
    text: str


class Rerank(LitSpec):
    def pre_setup(self, lit_api):
        self.api_path = "/v1/rerank"
        self.add_endpoint(self.api_path, self.rerank, ["POST"])

    async def rerank(self, request: Query):
        raise NotImplementedError

    def decode_request(self, request, context_kwargs=None):
        return request.text

    def encode_response(self, output, context_kwargs=None):
        return {"scores": output}


class Scores(ls.LitAPI):
    def predict(self, text):
        return np.array([len(text), np.nan])


def apis():
    second = ls.OpenAISpec()
    second.api_path = "/b/chat/completions"
    return [
        Tools(spec=ls.OpenAISpec(), enable_async=True),
        Batched(spec=second, max_batch_size=2, batch_timeout=20),
        Scores(spec=Rerank()),
    ]
"""
TEXT = """
class Words(ls.LitAPI):
    def predict(self, request):
        for word in request["text"].split():
            if word == "die":
                os._exit(3)
            yield word

    def encode_response(self, words):
        for word in words:
            yield {"letters": list(word), "about": {"word": word}}


class Describe(ls.LitAPI):
    def predict(self, request):
        return {"seen": repr(request), "count": len(request.get("letters", "")), "none": []}
"""
# As written for the first LitAPI, with nothing that would give it a batch size.
BARE = """
from litserve.api import LitAPI

class Api(LitAPI):
    def __init__(self):
        self.factor = 2

    def setup(self, devices):
        pass

    def decode_request(self, request, **kwargs):
        return request["x"]

    def batch(self, inputs):
        return {"xs": inputs}

    def predict(self, x, **kwargs):
        return {"ys": [each * self.factor for each in x["xs"]]}

    def unbatch(self, output):
        return output["ys"]

if __name__ == "__main__":
    raise SystemExit("this would test it")
"""
CALLER = """
class TritonPythonModel:
    def execute(self, requests):
        text = pb_utils.Tensor("text", get(requests[0], "TEXT"))
        call = pb_utils.InferenceRequest(
            model_name="text", inputs=[text], requested_output_names=["letters"]
        )
        answers = [a for a in call.exec(decoupled=True) if a.output_tensors()]
        return [reply(Y=np.array([a.output_tensors()[0].shape()[0] for a in answers], np.float32))]
"""


def build(repository):
    (add_script(repository, "typed", TYPED) / "starter.py").write_text(STARTER)
    add_script(repository, "specs", script(SPECS, "ls.LitServer(apis(), 'cpu')"))
    two = "ls.LitServer([Words(stream=True), Describe(api_path='/describe')], 'cpu')"
    add_script(repository, "text", script(TEXT, two))
    add_script(repository, "bare", BARE, file="model.py")
    repository.add("caller", CALLER, inp("TEXT", "BYTES", [1]) + out("Y"))
    gives = out("SEEN", "BYTES", [1]) + out("COUNT", "INT32", [1]) + out("NONE", "BYTES")
    described = {"seen": "SEEN", "count": "COUNT", "none": "NONE"}
    repository.add_ensemble(
        "chain",
        inp("TEXT", "BYTES", [1]) + gives,
        step("text", {"text": "TEXT"}, {"letters": "letters", "about": "about"}),
        step("text_describe", {"letters": "letters", "info": "about"}, described),
    )
    repository.add_ensemble(
        "direct",
        inp("MANY", "INT32") + inp("ONE", "INT32", [1]) + inp("JSON", "BYTES", [1]) + gives,
        step("text_describe", {"many": "MANY", "one": "ONE", "json": "JSON"}, described),
    )


@pytest.fixture
def web(server):
    with http(server.http_address) as client:
        yield client


@pytest.fixture(params=["grpc", "http"])
def remote(request, server):
    address = server.address if request.param == "grpc" else server.http_address
    return lambda name, **options: RemoteModel(f"{request.param}://{address}/{name}", **options)


def test_nested_models_with_postponed_annotations_and_a_process_pool(web, remote):
    order = {"items": [{"price": 1}, {"price": 2}], "day": "2020-01-10"}
    prices = [{"price": 12}, {"price": 14}]
    assert web.post("/orders", json=order).json() == prices
    with remote("typed") as model:
        assert model(**order) == prices
        assert list(model.stream(**order)) == [prices]


def test_an_upload_behind_a_bearer_token(web, remote):
    key, content = {"Authorization": "Bearer sesame"}, b"\xff" + bytes(2 << 20)
    assert web.post("/files", files={"request": b"a"}).status_code == 401
    answer = web.post("/files", files={"request": content}, headers=key)
    assert (answer.content, answer.headers["content-type"]) == (content[::-1] + b"!", "audio/wav")
    assert web.post("/files", files={"request": b"source"}, headers=key).text == TYPED
    assert web.post("/files", files={"other": b"a"}, headers=key).status_code == 422
    with remote("typed_files", token="sesame") as model:
        assert model(b"\xffab") == b"ba\xff!"


def test_async_tool_calls_and_batched_chat(server):
    def create(prefix, text, **options):
        url = f"http://{server.http_address}/{prefix}"
        with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as sdk:
            messages = [{"role": "user", "content": text}]
            return sdk.chat.completions.create(model="m", messages=messages, **options)

    function = {"name": "weather", "description": "", "parameters": {}}
    called = create("v1", "?", tools=[{"type": "function", "function": function}])
    assert called.choices[0].message.tool_calls[0].function.name == "weather"
    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(create, "bb", "xy"))
    assert [a.choices[0].message.content for a in answers] == ["x/2 x/2 ", "y/2 y/2 "]
    assert answers[0].usage.total_tokens == 2


def test_a_custom_spec_decodes_the_type_that_its_handler_takes(server, web, client):
    assert web.post("/v1/rerank", json={"text": "abc"}).text == '{"scores":[3.0,null]}'
    assert web.post("/v1/rerank", json={}).status_code == 422
    assert infer(client, "specs_v1_rerank", {"text": np.array(["a"], object)})["scores"][0] == 1
    server.wait_for_log("Rerank.rerank, a spec's own handler for /v1/rerank, is not served")


def test_a_bare_class_with_batch_hooks_is_batched(client):
    futures = [infer_later(client, "bare", whole({"x": x})) for x in range(12)]
    assert [parsed(future.result()) for future in futures] == list(range(0, 24, 2))


def test_lists_of_one_and_json_pass_between_hosted_steps(client):
    with Stream(client) as stream:
        stream.send("chain", {"TEXT": np.array(["a bc"], object)})
        first, second = stream.collect()
    assert literal_eval(first["SEEN"][0].decode()) == {"letters": ["a"], "info": {"word": "a"}}
    assert (second["COUNT"].tolist(), second["COUNT"].dtype) == ([2], np.int32)
    assert (second["NONE"].shape, second["NONE"].dtype) == ((0,), object)


def test_an_ensembles_dims_and_its_callers_hints_reach_a_hosted_step(web):
    tensors = [
        tensor("MANY", "INT32", [1], [1]),
        tensor("ONE", "INT32", [1], [2]),
        tensor("JSON", "BYTES", [1], content_type="application/json") | {"data": ['{"a": 1}']},
    ]
    seen = web.post("/v2/models/direct/infer", json={"inputs": tensors}).json()["outputs"][0]
    assert literal_eval(seen["data"][0]) == {"many": [1], "one": 2, "json": {"a": 1}}


def test_bls_to_a_streaming_api(client):
    assert lists(infer(client, "caller", {"TEXT": np.array(["a bcd"], object)})) == {"Y": [1, 3]}


def test_generate_gives_json_as_it_was(web):
    answer = web.post("/v2/models/text/generate_stream", json={"text": "a"})
    event = json.loads(answer.text.removeprefix("data: "))
    assert event == {
        "model_name": "text",
        "model_version": "1",
        "letters": ["a"],
        "about": {"word": "a"},
    }


def test_remote_model_streams_and_takes_keys_or_a_document(remote):
    with remote("text") as words, remote("text_describe") as describe:
        items = [item.as_dict() for item in words.stream(text="ab cd")]
        assert items[1] == {"letters": ["c", "d"], "about": {"word": "cd"}}
        assert list(words.stream({"text": "a"})) == [{"letters": ["a"], "about": {"word": "a"}}]
        assert describe({"letters": [1]})["count"] == 1
        assert literal_eval(describe(a=[1], b=2.5, c={"d": None})["seen"]) == {
            "a": [1],
            "b": 2.5,
            "c": {"d": None},
        }
        with pytest.raises(ModelError, match="AttributeError"):
            describe("[]")


def test_a_worker_that_dies_in_a_stream_fails_it_and_is_replaced(web, remote):
    lines = []
    with (
        web.stream("POST", "/models/text/predict", json={"text": "a die"}) as response,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        lines.extend(map(json.loads, response.iter_lines()))
    assert [list(line) for line in lines] == [["letters", "about"], ["error"]]
    with remote("text") as words:
        assert len(list(words.stream(text="a b"))) == 2
