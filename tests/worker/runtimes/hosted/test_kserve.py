"""pytorchserver folders, and scripts for kserve and kfserving."""

import numpy as np
import pytest
import torch

from tests.support.clients import floats, infer, infer_later
from tests.support.gates import failure
from tests.support.models import inp, out, parameter, step
from tests.support.server import Server
from tests.worker.runtimes.hosted.calling import ask, http, lists
from tests.worker.runtimes.hosted.scripts import add_script, script

NET = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = torch.nn.Linear(2, 1), torch.nn.Dropout(0.9)

    def forward(self, x):
        print(f"rows {len(x)}", flush=True)
        return self.dropout(self.linear(x))

if __name__ == "__main__":
    raise SystemExit("this would train")
"""
TWO_CLASSES = NET + "class Block(torch.nn.Module): pass"
DICTS = """
import argparse, kserve
from kserve.errors import InvalidInput

class Doubler(kserve.Model):
    def load(self):
        self.factor, self.ready = 2, True

    async def preprocess(self, payload, headers=None):
        if not payload["instances"]:
            raise InvalidInput("nothing to do")
        return payload

    def predict(self, payload, headers, response_headers):
        response_headers["x-seen"] = headers.get("x-tag", "")
        return {"predictions": [x * self.factor for x in payload["instances"]]}

    def explain(self, payload):
        return {"explanations": "doubled"}

    def stop(self):
        print("doubler stopped", flush=True)

if __name__ == "__main__":
    arguments, _ = argparse.ArgumentParser(parents=[kserve.model_server.parser]).parse_known_args()
    model = Doubler("custom-model", return_response_headers=True)
    model.load()
    kserve.ModelServer().start([model])
"""
TENSORS = """
import kserve

class Negator(kserve.Model):
    def get_input_types(self):
        return [{"name": "x", "datatype": "FP32", "shape": [-1]}]

    async def predict(self, payload: kserve.InferRequest, headers=None):
        values = -payload.inputs[0].as_numpy()
        output = kserve.InferOutput("y", list(values.shape), "FP32", data=values.tolist())
        return kserve.InferResponse("id", self.name, [output])
"""
OLD = """
import kfserving

class Old(kfserving.KFModel):
    def load(self):
        self.word = open(kfserving.Storage.download("word.txt")).read()
        self.ready = True

    def predict(self, request):
        return {"predictions": [self.word] * len(request["instances"])}

if __name__ == "__main__":
    kfserving.KFServer(workers=1).start([Old("old")])
"""
FEATURES = """
class Api(ls.LitAPI):
    def predict(self, request):
        return {"features": [[len(word), 1] for word in request["text"].split()]}
"""
FLATTEN = """
class TritonPythonModel:
    def execute(self, requests):
        return [reply(Y=get(request, "X").ravel() + 1) for request in requests]
"""
BATCHED = (
    "max_batch_size: 2\ndynamic_batching { max_queue_delay_microseconds: 30000000 }\n"
    + inp("x", dims=[2])
    + out("y", dims=[1])
    + parameter("inferlane.model_class_name", "Net")
)
FLAGS = ["--exit-on-error=false"]


def add_folder(folder, files):
    folder.mkdir(parents=True)
    state = {"linear.weight": torch.tensor([[2.0, 3.0]]), "linear.bias": torch.tensor([1.0])}
    torch.save(state, folder / "model.pt")
    for name, text in files.items():
        (folder / name).write_text(text)


def build(repository):
    root = repository.path
    add_folder(root / "net", {"my-net.py": NET})
    add_folder(root / "batched/1", {"net.py": TWO_CLASSES})
    (root / "batched/config.pbtxt").write_text(BATCHED)
    add_folder(root / "no_class", {})
    add_folder(root / "two_files", {"a.py": NET, "b.py": NET})
    add_folder(root / "two_classes", {"model.py": TWO_CLASSES})
    add_script(repository, "doubler", DICTS)
    add_script(repository, "negator", TENSORS)
    (add_script(repository, "old", OLD) / "word.txt").write_text("hello")
    add_script(repository, "features", script(FEATURES))
    repository.add("flatten", FLATTEN, inp("X", dims=[-1, 1]) + out("Y"))
    repository.add_ensemble(
        "mixed",
        inp("TEXT", "BYTES", [1]) + out("SCORES"),
        step("features", {"text": "TEXT"}, {"features": "features"}),
        step("net", {"instances": "features"}, {"predictions": "raw"}),
        step("flatten", {"X": "raw"}, {"Y": "SCORES"}),
    )


@pytest.fixture
def web(server):
    with http(server.http_address) as client:
        yield client


def test_a_pytorchserver_folder_over_v1_and_v2(web, client):
    for instances in ([[1.0, 1.0], [0.0, 2.0]], [[1, 1], [0, 2]]):
        answer = web.post("/v1/models/net:predict", json={"instances": instances})
        assert answer.json() == {"predictions": [[6], [7]]}
    for name, dtype in (("instances", np.float32), ("any", np.float64)):
        outputs = infer(client, "net", {name: np.ones((1, 2), dtype)})
        assert lists(outputs) == {"predictions": [[6]]}
        assert outputs["predictions"].dtype == np.float32
    metadata = client.get_model_metadata("net")
    assert (metadata.inputs[0].name, metadata.outputs[0].name) == ("instances", "predictions")


@pytest.mark.parametrize(
    ("path", "body", "status", "phrase"),
    [
        ("net:predict", b"{", 400, "JSON"),
        ("net:predict", b'{"instances": 1}', 400, "to be a list"),
        ("net:predict", b"{}", 400, "instances"),
        ("net:predict", b'{"instances": [[1], [1, 2]]}', 400, "not a tensor"),
        ("net:predict", b'{"instances": [[1.0]]}', 500, "RuntimeError"),
        ("net:explain", b"{}", 501, "explain"),
        ("absent:predict", b"{}", 404, "absent"),
        ("flatten:predict", b"{}", 400, "/v2/models/flatten/infer"),
        ("doubler:predict", b'{"instances": []}', 400, "nothing to do"),
        ("doubler:predict", b'{"instances": "x"}', 400, "to be a list"),
    ],
)
def test_v1_errors(web, path, body, status, phrase):
    answer = web.post(f"/v1/models/{path}", content=body)
    assert answer.status_code == status
    assert phrase in answer.json()["error"]


def test_a_config_beside_the_folder_declares_and_batches(server, client):
    futures = [infer_later(client, "batched", {"x": floats([x, 0])}) for x in (1, 2)]
    assert [future.result()["y"].tolist() for future in futures] == [[[3]], [[5]]]
    server.wait_for_log(r"batched.* rows 2")
    assert failure(infer, client, "batched", {"x": floats([1])})[0] == "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("no_class", "no .py file"),
        ("two_files", "a.py, b.py"),
        ("two_classes", "Net, Block with --model-class-name"),
    ],
)
def test_a_folder_without_one_class_says_so(client, name, phrase):
    (status,) = [m for m in client.get_model_repository_index().models if m.name == name]
    assert phrase in status.reason


def test_a_lone_folder_with_a_class_name(server):
    with Server(server.repository.path / "two_classes", "--model-class-name=Net") as lone:
        outputs = infer(lone.ready().client(), "two_classes", {"instances": floats([0, 0])})
    assert outputs["predictions"].tolist() == [[1]]


def test_a_kserve_script_answers_to_both_its_names(web, client):
    for name in ("doubler", "custom-model"):
        answer = web.post(
            f"/v1/models/{name}:predict", json={"instances": [1, 2]}, headers={"X-Tag": "t"}
        )
        assert (answer.json(), answer.headers["x-seen"]) == ({"predictions": [2, 4]}, "t")
        assert web.get(f"/v1/models/{name}").json() == {"name": name, "ready": True}
        assert lists(infer(client, name, {"input-0": floats(3)})) == {"predictions": [6]}
        assert client.is_model_ready(name)
        assert client.get_model_metadata(name).platform == "kserve"
    explained = web.post("/v1/models/doubler:explain", json={"instances": [1]})
    assert explained.json() == {"explanations": "doubled"}
    assert ask(client, "doubler", {"instances": ["a"]}) == {"predictions": ["aa"]}
    for path in ("/v1/models", "/v2/models"):
        assert "custom-model" in web.get(path).json()["models"]
    assert web.get("/").json() == {"status": "alive"}


def test_a_model_for_v2_gets_an_infer_request(client):
    outputs = infer(client, "negator", {"x": floats(1, 2)})
    assert (outputs["y"].tolist(), outputs["y"].dtype) == ([-1, -2], np.float32)
    assert client.get_model_metadata("negator").inputs[0].name == "x"


def test_a_kfserving_script(web):
    answer = web.post("/v1/models/old:predict", json={"instances": [0, 0]})
    assert answer.json() == {"predictions": ["hello", "hello"]}


def test_three_kinds_of_model_in_one_ensemble(client):
    outputs = infer(client, "mixed", {"TEXT": np.array(["a bcd"], object)})
    assert outputs["SCORES"].tolist() == [7, 11]


def test_stop_is_called(server):
    with Server(server.repository.path / "doubler/1/server.py") as lone:
        lone.ready().stop()
    assert "doubler stopped" in lone.log


def test_generate_refuses_a_lone_surrogate(web):
    reply = web.post("/v2/models/doubler/generate", content=rb'{"instances": ["\ud800"]}')
    assert reply.status_code == 400
    assert "lone surrogate" in reply.json()["error"]
