"""Scripts in the styles of KServe's documentation."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from inferlane_client import RemoteModel
from tests.support.clients import floats, infer, to_inputs
from tests.support.models import Repository, inp, out, parameter, step
from tests.support.server import Server
from tests.support.web import tensor
from tests.worker.runtimes.hosted.calling import http, lists
from tests.worker.runtimes.hosted.scripts import add_script

pytestmark = pytest.mark.slow

SEVERAL = """
import kserve

class Echo(kserve.Model):
    async def predict(self, payload, headers=None):
        if isinstance(payload, bytes):
            return {"bytes": len(payload)}
        if "stream" in payload:
            return letters(payload["stream"])
        return {"predictions": [x + 0.5 for x in payload["instances"]]}

async def letters(word):
    for letter in word:
        yield letter

class Kinds(kserve.Model):
    def predict(self, payload, headers=None):
        kinds = [type(item).__name__ for item in payload.inputs[0].data]
        output = {"name": "kinds", "shape": [len(kinds)], "datatype": "BYTES", "data": kinds}
        return {"model_name": self.name, "outputs": [output], "parameters": {"by": "json"}}

if __name__ == "__main__":
    models = [Echo("echo"), Kinds("kinds")]
    for model in models:
        model.load()
    kserve.ModelServer().start(models)
"""
TRANSFORMER = """
import kserve

class Scale(kserve.Model):
    def preprocess(self, payload, headers=None):
        return {"instances": [x * 10 for x in payload["instances"]]}

    async def postprocess(self, response, headers=None):
        return {"predictions": [-x for x in response["predictions"]]}
"""
FORWARDER = """
import kserve

class Forwarder(kserve.Model):
    pass
"""
OLD_MAIN = """
import argparse
import kfserving
from .transformer import Scale

parser = argparse.ArgumentParser(parents=[kfserving.kfserver.parser])
parser.add_argument("--predictor_host", required=True)
args, _ = parser.parse_known_args()

if __name__ == "__main__":
    kfserving.KFServer().start(models=[Scale("old", args.predictor_host)])
"""
OLD_TRANSFORMER = """
import kfserving

class Scale(kfserving.KFModel):
    def __init__(self, name, predictor_host):
        super().__init__(name)
        self.predictor_host = predictor_host

    def preprocess(self, inputs):
        return {"instances": [x * 10 for x in inputs["instances"]]}
"""


class Predictor(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        body = json.dumps({"predictions": [x + 1 for x in request["instances"]]}).encode()
        self.send_response(200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("models"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Predictor) as predictor:
        threading.Thread(target=predictor.serve_forever, daemon=True).start()
        flag = f"--predictor_host=127.0.0.1:{predictor.server_port}"
        config = parameter("inferlane.script_args", flag)
        add_script(repository, "several", SEVERAL)
        add_script(repository, "scale", TRANSFORMER, config)
        add_script(repository, "forwarder", FORWARDER, config)
        package = repository.path / "old_transformer"
        package.mkdir()
        (package / "__main__.py").write_text(OLD_MAIN)
        (package / "transformer.py").write_text(OLD_TRANSFORMER)
        (package / "config.pbtxt").write_text(config + inp("x", "INT32") + out("predictions"))
        repository.add_ensemble(
            "a_chain",
            inp("X", "BYTES") + out("Y", "BYTES"),
            step("kinds", {"x": "X"}, {"kinds": "Y"}),
        )
        with Server(repository.path) as server:
            yield server.ready()
        predictor.shutdown()


@pytest.fixture
def web(server):
    with http(server.http_address) as client:
        yield client


def test_transformers_of_both_generations_forward_to_their_predictor(web, client):
    for name, expected in (("scale", -11), ("old", 11)):
        answer = web.post(f"/v1/models/{name}:predict", json={"instances": [1]})
        assert answer.json() == {"predictions": [expected]}
    assert lists(infer(client, "scale", {"any": floats(1)})) == {"predictions": [-11]}
    declared = infer(client, "old", {"x": np.array([1], np.int32)})["predictions"]
    assert (declared.tolist(), declared.dtype) == ([11], np.float32)


def test_a_v2_request_that_is_passed_on_unchanged_reaches_a_v1_predictor_as_a_dict(client):
    assert lists(infer(client, "forwarder", {"any": floats(1)})) == {"predictions": [2]}


def test_a_v2_model_gets_bytes_on_grpc_and_text_on_http_and_may_answer_in_json(web, client):
    result = client.infer("kinds", to_inputs({"x": np.array([b"a"], object)}))
    assert result.as_numpy("kinds").tolist() == [b"bytes"]
    assert result.get_response().parameters["by"].string_param == "json"
    request = {"inputs": [tensor("x", "BYTES", [1], ["a"])]}
    answer = web.post("/v2/models/kinds/infer", json=request).json()
    assert (answer["outputs"][0]["data"], answer["parameters"]) == (["str"], {"by": "json"})


def test_v2_probes_have_the_bodies_that_kserves_client_reads(web):
    assert web.get("/v2/health/live").json() == {"live": True}
    assert web.get("/v2/health/ready").json() == {"ready": True}
    assert web.get("/v2/models/echo/ready").json() == {"name": "echo", "ready": True}


def test_an_ensemble_waits_for_a_scripts_further_model(client):
    assert lists(infer(client, "a_chain", {"X": np.array([b"a"], object)})) == {"Y": [b"bytes"]}


def test_a_body_that_is_not_called_json_comes_as_bytes(web):
    for kind in ("text/plain", "text/csv", "image/png"):
        answer = web.post("/v1/models/echo:predict", content=b"12", headers={"content-type": kind})
        assert answer.json() == {"bytes": 2}


def test_an_async_iterator_is_streamed_on_v1(web, server):
    answer = web.post("/v1/models/echo:predict", json={"stream": "abc"})
    assert (answer.text, answer.headers["transfer-encoding"]) == ("abc", "chunked")
    with RemoteModel(f"grpc://{server.address}/echo") as model:
        assert model({"stream": "abc"}) == "abc"
        assert model(instances=[1]).tolist() == [1.5]


def test_cloud_events_are_answered_in_kind(web):
    event = {"specversion": "1.0", "id": "1", "type": "t", "source": "s", "time": "2020-01-01"}
    request, expected = {"instances": [1]}, {"predictions": [1.5]}
    headers = {f"ce-{key}": value for key, value in event.items()}
    binary = web.post("/v1/models/echo:predict", json=request, headers=headers)
    assert (binary.json(), binary.headers["ce-type"]) == (expected, "io.kserve.inference.response")
    headers = {"content-type": "application/cloudevents+json"}
    whole = web.post("/v1/models/echo:predict", json={**event, "data": request}, headers=headers)
    assert whole.json()["data"] == expected
    assert whole.headers["content-type"] == headers["content-type"]
