"""Where hosting does more than LitServe, and the hooks beside the five main ones."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
import tritonclient.grpc as triton

from tests.support.clients import Stream, infer, infer_later, to_inputs
from tests.support.gates import failure
from tests.support.metrics import enqueue
from tests.support.models import inp, out, step
from tests.worker.runtimes.hosted.calling import ask, http, lists, parsed, whole
from tests.worker.runtimes.hosted.scripts import add_script, script

BATCH = """
class Api(ls.LitAPI):
    def __init__(self):  # as written for the first LitAPI, which had no constructor
        self.offset = 1

    def setup(self, devices):
        pass

    def decode_request(self, request):
        return int(request["x"])

    def predict(self, xs, context):
        assert len(context) == len(xs)
        return [(x + self.offset, len(xs)) for x in xs if x != 99]

    def encode_response(self, output):
        return {"y": 12 // output[0], "batch": output[1]}
"""
STREAMS = """
class Api(ls.LitAPI):
    def predict(self, request):
        try:
            for index in range(request["count"]):
                yield {"n": index, "pad": "x" * request.get("pad", 0)}
            raise ValueError("ran dry")
        finally:
            print("closed " + request["id"], flush=True)

    def encode_response(self, outputs):
        yield from outputs


class Waiting(ls.LitAPI):
    async def predict(self, request):
        try:
            while True:
                yield {"pad": "x" * request["pad"]}
                await asyncio.sleep(request["pause"])
        finally:
            print("closed " + request["id"], flush=True)

    async def encode_response(self, outputs):
        async for output in outputs:
            yield output


def apis():
    waiting = Waiting(stream=True, enable_async=True, api_path="/a")
    return [Api(stream=True, api_path="/dry"), waiting]
"""
ECHO = """
class Api(ls.LitAPI):
    def predict(self, request):
        self.log("seen", sorted(request))
        return {**request, "types": [type(value).__name__ for value in request.values()]}

    def health(self):
        return not (HERE / "sick").exists()


class Events(ls.Callback):
    def on_after_setup(self, lit_api):
        print(f"set up on {lit_api.device}", flush=True)

    def on_before_predict(self, lit_api):
        raise RuntimeError("a callback's own trouble")

    def on_response(self, litserver):
        print("responded", flush=True)


class Printer(ls.Logger):
    def process(self, key, value):
        print(f"logged {key} {value}", flush=True)  # one write, since another thread prints too
"""
IMPATIENT = """
class Api(ls.LitAPI):
    def predict(self, request):
        if "hold" in request:
            print("holding", flush=True)
            while not (HERE / "go").exists():
                time.sleep(0.01)
        return request
"""
GUARDED = """
class Api(ls.LitAPI):
    def authorize(self, x_token: str = Header("")):
        if x_token != "sesame":
            raise HTTPException(403 if x_token else 401, "no entry", {"WWW-Authenticate": "Token"})

    def predict(self, request):
        return {"y": request["x"] * 2}
"""
OPENAI = """
class Chat(ls.LitAPI):
    def predict(self, request, context):
        for word in request.messages[-1].content.split():
            if word == "boom":
                raise ValueError("a bad word")
            yield f"{word}@{context['temperature']} "


class Embed(ls.LitAPI):
    def predict(self, texts):
        texts = [texts] if isinstance(texts, str) else texts
        return np.array([[len(text), 0.5] for text in texts])
"""
OVERLAP = """
class Api(ls.LitAPI):
    def setup(self, device):
        self.both = asyncio.Barrier(2)

    async def predict(self, request):
        return {"place": await self.both.wait()}
"""


def build(repository):
    def add(name, classes, apis, options=""):
        add_script(repository, name, script(classes, f"ls.LitServer({apis}, 'cpu', {options})"))

    add("batch", BATCH, "Api()", "max_batch_size=3, batch_timeout=20, api_path='/batch'")
    add("streams", STREAMS, "apis()")
    observed = "callbacks=Events(), loggers=Printer(), max_payload_size=1000"
    add("echo", ECHO, "Api()", observed)
    add("impatient", IMPATIENT, "Api(api_path='/impatient')", "timeout=1")
    add("guarded", GUARDED, "Api()", "workers_per_device=2")
    add("chat", OPENAI, "[Chat(spec=ls.OpenAISpec()), Embed(spec=ls.OpenAIEmbeddingSpec())]")
    add_script(repository, "bare", script(OVERLAP, None), file="model.py")
    repository.add_ensemble(
        "behind", inp("X", dims=[1]) + out("Y"), step("guarded", {"x": "X"}, {"y": "Y"})
    )


@pytest.fixture
def web(server):
    with http(server.http_address) as client:
        yield client


def test_one_requests_decode_or_encode_error_spares_its_batch(web):
    with ThreadPoolExecutor(3) as pool:
        sent = pool.map(lambda x: web.post("/batch", json={"x": x}), ["bad", -1, 2])
        undecodable, unencodable, good = sent
    assert (undecodable.status_code, unencodable.status_code) == (500, 500)
    assert undecodable.json()["detail"].startswith("ValueError: invalid literal")
    assert unencodable.json()["detail"].startswith("ZeroDivisionError")
    assert good.json() == {"y": 4, "batch": 2}


def test_a_wrong_output_count_fails_the_batch(client):
    for future in [infer_later(client, "batch", whole({"x": x})) for x in (1, 99, 2)]:
        status, message = failure(future.result)
        assert status == "INTERNAL"
        assert "gave 2 outputs for 3 requests" in message


def test_a_failed_stream_ends_in_a_visible_error(web, client):
    lines = []
    with (
        web.stream("POST", "/dry", json={"count": 1, "id": "a"}) as response,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        lines.extend(map(json.loads, response.iter_lines()))
    assert lines == [{"n": 0, "pad": ""}, {"error": "ValueError: ran dry"}]
    at_once = web.post("/dry", json={"count": 0, "id": "b"})
    assert (at_once.status_code, at_once.json()) == (500, {"detail": "ValueError: ran dry"})
    with Stream(client) as stream:
        stream.send("streams", whole({"count": 1, "id": "c"}))
        stream.receive()
        assert failure(stream.receive)[1] == "ValueError: ran dry"


@pytest.mark.parametrize("path", ["/dry", "/a"])
def test_a_client_that_leaves_closes_its_generator(server, web, path):
    request = {"count": 10**12, "pad": 1000, "pause": 3600, "id": f"left{path}"}
    with web.stream("POST", path, json=request) as response:
        next(response.iter_lines())
    server.wait_for_log(f"closed left{path}")


def test_an_unread_async_stream_does_not_hold_up_the_others(server, web):
    flood = {"pad": 1 << 20, "pause": 0, "id": "flood"}
    with web.stream("POST", "/a", json=flood):
        for _ in range(30):  # by when the flood has long filled every buffer on its way
            with web.stream("POST", "/a", json={"pad": 1, "pause": 9, "id": "other"}) as other:
                assert next(other.iter_lines()) == '{"pad": "x"}'
    server.wait_for_log("closed flood")


def test_a_bare_async_class_overlaps_its_requests(client):
    futures = [infer_later(client, "bare", whole({})) for _ in range(2)]
    assert {parsed(future.result())["place"] for future in futures} == {0, 1}


def test_values_are_what_json_would_give(client):
    given = {
        "one": np.array([1.5], np.float32),
        "grid": np.ones((1, 2), np.int16),
        "raw": np.array([b"\xff"], object),
    }
    assert lists(infer(client, "echo", given)) == {
        "one": [1.5],
        "grid": [[1, 1]],
        "raw": [b"\xff"],
        "types": [b"float", b"list", b"bytes"],
    }
    as_arrays = infer(client, "echo", given, parameters={"inferlane.arrays": True})
    assert as_arrays["types"].tolist() == [b"float", b"ndarray", b"bytes"]
    assert as_arrays["grid"].dtype == np.int16
    (forced,) = to_inputs({"one": given["one"]})
    forced._get_tensor().parameters["list"].bool_param = True
    assert client.infer("echo", [forced]).as_numpy("types").tolist() == [b"list"]


def test_what_no_tensor_can_hold_is_marked_json(client):
    result = client.infer(
        "echo", to_inputs(whole({"a": [1, [2]]})), outputs=[triton.InferRequestedOutput("a")]
    )
    assert result.get_output("a").parameters["content_type"].string_param == "application/json"
    assert json.loads(result.as_numpy("a")[0]) == [1, [2]]
    status, message = failure(infer, client, "echo", whole({"a": 1}), ["b"])
    assert (status, message) == ("INVALID_ARGUMENT", "the answer has no 'b', only ['a', 'types']")


def test_v2_over_http_and_generate(web):
    tensor = {"name": "request", "datatype": "BYTES", "shape": [1], "data": ['{"a": 1}']}
    (output,) = web.post("/v2/models/echo/infer", json={"inputs": [tensor]}).json()["outputs"]
    assert json.loads(output["data"][0]) == {"a": 1, "types": ["int"]}
    generated = web.post("/v2/models/echo/generate", json={"a": [1], "b": "x"}).json()
    assert generated["types"] == ["list", "str"]


def test_json_is_read_whatever_curl_calls_it_and_forms_too(web):
    form = {"content-type": "application/x-www-form-urlencoded"}
    for body in (b'{"a": "1"}', b'\xef\xbb\xbf{"a": "1"}\r\n', b"a=1"):
        answer = web.post("/models/echo/predict", content=body, headers=form)
        assert answer.json() == {"a": "1", "types": ["str"]}
    malformed = web.post("/models/echo/predict", content=b"{")
    assert malformed.status_code == 400
    assert "JSON" in malformed.json()["detail"]
    assert web.post("/models/echo/predict", json={"a": "x" * 1000}).status_code == 413


def test_a_path_that_two_models_want_names_them(web):
    answer = web.post("/predict", json={})
    assert answer.status_code == 409
    assert "/models/echo/predict" in answer.json()["error"]
    assert web.get("/batch").status_code == 405


def test_callbacks_loggers_and_health(server, client, web):
    ask(client, "echo", {"observed": 1})
    for line in ("set up on cpu", r"logged seen \['observed'\]", "responded", "own trouble"):
        server.wait_for_log(line)
    sick = server.repository.path / "echo/1/sick"
    sick.touch()
    assert not client.is_model_ready("echo")
    assert web.get("/health").status_code == 503
    sick.unlink()
    assert web.get("/health").text == "ok"


def test_a_request_that_waits_past_the_timeout_gets_504(server, client, web):
    held = infer_later(client, "impatient", whole({"hold": 1}))
    server.wait_for_log("holding")
    late = enqueue(server, "impatient", whole({}))  # its wait counts from its arrival
    assert failure(ask, client, "impatient", {}, client_timeout=1.5)[0] == "DEADLINE_EXCEEDED"
    server.repository.touch("impatient", "go")
    assert failure(late.result) == ("DEADLINE_EXCEEDED", "Request timed out")
    assert parsed(held.result())["hold"] == 1


def test_authorize_guards_every_way_in(server, client, web):
    key, x = {"x-token": "sesame"}, {"X": np.array([2], np.float32)}
    refused = web.post("/models/guarded/predict", json={"x": 1})
    assert (refused.status_code, refused.json()) == (401, {"detail": "no entry"})
    assert refused.headers["www-authenticate"] == "Token"
    assert web.post("/models/guarded/predict", json={"x": 1}, headers=key).json() == {"y": 2}
    assert web.get("/models/guarded/info").status_code == 401
    assert web.post("/v2/models/guarded/generate", json={"x": 1}).status_code == 401
    assert web.post("/v2/models/guarded/generate", json={"x": 1}, headers=key).json()["y"] == 2
    assert failure(ask, client, "guarded", {"x": 1}) == ("UNAUTHENTICATED", "no entry")
    wrong = {"x-token": "barley"}
    assert failure(ask, client, "guarded", {"x": 1}, headers=wrong)[0] == "PERMISSION_DENIED"
    assert ask(client, "guarded", {"x": 1}, headers=key) == {"y": 2}
    assert failure(infer, client, "behind", x)[0] == "UNAUTHENTICATED"
    assert infer(client, "behind", x, headers=key)["Y"].tolist() == [4]
    with Stream(client) as stream:
        stream.send("guarded", whole({"x": 1}))
        assert failure(stream.receive)[1] == "no entry"
    with Stream(client, headers=key) as stream:
        stream.send("guarded", whole({"x": 1}))
        assert list(map(parsed, stream.collect())) == [{"y": 2}]


def test_workers_per_device(client):
    (group,) = client.get_model_config("guarded").config.instance_group
    assert (group.count, group.kind) == (2, group.KIND_CPU)


@pytest.fixture
def sdk(server):
    url = f"http://{server.http_address}/v1"
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        yield client


def test_openai_chat(sdk):
    def create(text, **options):
        messages = [{"role": "user", "content": text}]
        return sdk.chat.completions.create(model="m", messages=messages, temperature=1, **options)

    choices = create("a b", n=2).choices
    assert [choice.message.content for choice in choices] == ["a@1.0 b@1.0 "] * 2
    chunks = [chunk.choices[0] for chunk in create("a b", stream=True)]
    assert [chunk.delta.content for chunk in chunks] == ["a@1.0 ", "b@1.0 ", None]
    assert chunks[-1].finish_reason == "stop"
    with pytest.raises(openai.APIError, match="a bad word"):
        list(create("a boom", stream=True))
    with pytest.raises(openai.InternalServerError, match="a bad word"):
        create("a boom")
    assert "chat" in [model.id for model in sdk.models.list()]


def test_openai_embeddings_and_both_over_grpc(sdk, client):
    made = sdk.embeddings.create(model="m", input=["a", "abc"])
    assert [item.embedding for item in made.data] == [[1, 0.5], [3, 0.5]]
    answer = ask(client, "chat_v1_embeddings", {"model": "m", "input": "ab"})
    assert answer["data"][0]["embedding"] == [2, 0.5]
    with Stream(client) as stream:
        stream.send("chat", whole({"messages": [{"role": "user", "content": "a"}]}))
        (completion,) = map(parsed, stream.collect())
    assert completion["choices"][0]["message"]["content"] == "a@0.7 "
