"""`backend: "x"` runs x/model.py. The script here does all that Triton's vLLM backend relies on."""

import json

import numpy as np
import pytest

from tests.support.clients import Stream, to_arrays
from tests.support.commands import run
from tests.support.control import EXPLICIT, reason, states
from tests.support.metrics import metric
from tests.support.models import PRELUDE, Repository, parameter
from tests.support.server import Server, eventually
from tests.support.web import Web

SCRIPT = """
import importlib.util, queue
from utils.metrics import PREFIX


class TritonPythonModel:
    @classmethod
    def auto_complete_config(cls, config):
        given = config.as_dict()
        assert (given["input"], given["output"], type(given["parameters"])) == ([], [], dict)
        config.add_input({"name": "text_input", "data_type": "TYPE_STRING", "dims": [1]})
        config.add_input(dict(name="stream", data_type="TYPE_BOOL", dims=[1], optional=True))
        config.add_output({"name": "text_output", "data_type": "TYPE_STRING", "dims": [-1]})
        config.add_output({"name": "num_input_tokens", "data_type": "TYPE_UINT32", "dims": [1]})
        config.set_model_transaction_policy(dict(decoupled=True))
        config.set_max_batch_size(0)
        return config

    def initialize(self, args):
        self.args, self.work = args, queue.Queue()
        assert pb_utils.using_decoupled_model_transaction_policy(json.loads(args["model_config"]))
        self.settings = json.loads(Path(pb_utils.get_model_dir(), "model.json").read_text())
        self.device = int(args["model_instance_device_id"])
        family, labels = pb_utils.MetricFamily, {"model": args["model_name"]}
        self.families = [
            family(PREFIX + "prompt_tokens_total", "Tokens", family.COUNTER),
            family(PREFIX + "running", "Requests", family.GAUGE),
            family(PREFIX + "first_token_seconds", "Seconds", family.HISTOGRAM),
        ]
        self.tokens, self.running = (each.Metric(labels=labels) for each in self.families[:2])
        self.seconds = self.families[2].Metric(labels=labels, buckets=[0.5, 2.0])
        pb_utils.Logger.log_info(f"engine for {self.settings['model']}")
        threading.Thread(target=self.serve, daemon=True).start()

    def execute(self, requests):
        for request in requests:
            self.work.put(request)

    def serve(self):
        while True:
            self.answer(self.work.get())
            self.work.task_done()

    def answer(self, request):
        sender, text = request.get_response_sender(), get(request, "text_input")[0].decode()
        stream = pb_utils.get_input_tensor_by_name(request, "stream")
        streams = bool(stream and stream.as_numpy()[0])
        empty = [pb_utils.Tensor("text_output", np.array(["N/A"], object))]
        if text == "wait":
            sender.send(reply(text_output=np.array(["begun"], object)))
            while not sender.is_cancelled():
                time.sleep(0.005)
            error = pb_utils.TritonError("it was cancelled", pb_utils.TritonError.CANCELLED)
            sender.send(pb_utils.InferenceResponse(empty, error=error), flags=FINAL)
            pb_utils.Logger.log_warn("saw the cancel")
        elif text == "unhealthy":
            error = pb_utils.TritonError("the engine is down", pb_utils.TritonError.UNAVAILABLE)
            sender.send(pb_utils.InferenceResponse(empty, error=error), flags=FINAL)
            pb_utils.unload_model(self.args["model_name"])
            pb_utils.Logger.log_error("went on after unloading itself")
        else:
            words = text.split() if streams else [self.surroundings(request)]
            self.tokens.increment(len(words))
            self.running.set(1)
            self.seconds.observe(1.0)
            for number, word in enumerate(words, 1):
                count = np.array(len(words), np.uint32)
                response = reply(text_output=np.array([word], object), num_input_tokens=count)
                sender.send(response, flags=FINAL if number == len(words) else 0)

    def surroundings(self, request):
        return json.dumps({
            "module": __name__,
            "model": self.settings["model"],
            "folder": pb_utils.get_model_dir(),
            "kind": self.args["model_instance_kind"],
            "sees_the_models_code": bool(importlib.util.find_spec("private")),
            "parameters": json.loads(request.parameters()),
        })

    def finalize(self):
        self.work.join()
        print("finalized " + self.args["model_name"])
"""


def add(repository, name, config='backend: "engine"\n'):
    (folder := repository.path / name / "1").mkdir(parents=True)
    (folder / "model.json").write_text(json.dumps({"model": f"weights of {name}"}))
    (folder / "private.py").touch()
    (folder.parent / "config.pbtxt").write_text(config)


@pytest.fixture(scope="module")
def backends(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("backends") / "engine").mkdir()
    (folder / "model.py").write_text(PRELUDE + SCRIPT)
    (folder / "utils").mkdir()
    (folder / "utils" / "metrics.py").write_text('PREFIX = "engine:"')
    return folder.parent


@pytest.fixture(scope="module")
def server(backends, tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("models"))
    for name in ("first", "counted", "failing"):
        add(repository, name)
    add(
        repository,
        "second",
        'backend: "engine" runtime: "model.py" instance_group { kind: KIND_MODEL }',
    )
    add(repository, "grouped", 'backend: "engine"\n' + parameter("inferlane.worker_group", "g"))
    add(repository, "misspelled", 'backend: "engnie"')
    add(repository, "outside", f'backend: "../{backends.name}/engine"')
    add(repository, "plan", 'platform: "tensorrt_plan"')
    flags = (f"--backend-directory={backends}", EXPLICIT, "--load-model=*", "--exit-on-error=false")
    with Server(repository.path, *flags) as server:
        server.repository = repository
        yield server.ready()


def prompt(text, **more):
    return {"text_input": np.array([text], object), **more}


def surroundings(client, model, **options):
    with Stream(client) as stream:
        stream.send(model, prompt("hello"), **options)
        [outputs] = stream.collect()
    return json.loads(outputs["text_output"][0])


def test_models_share_the_script_and_each_has_its_own_version_folder(server, client):
    for name, kind in (("first", "CPU"), ("second", "MODEL")):
        assert surroundings(client, name, parameters={"temperature": "0.5"}) == {
            "module": "model",
            "model": f"weights of {name}",
            "folder": str(server.repository.path / name / "1"),
            "kind": kind,
            "sees_the_models_code": False,
            "parameters": {"temperature": "0.5"},
        }
    assert surroundings(client, "grouped")["model"] == "weights of grouped"
    assert "engine for weights of first" in server.log
    assert "no effect" not in server.log


def test_the_completed_config_keeps_the_backends_name(client):
    config = client.get_model_config("first").config
    assert (config.backend, config.max_batch_size) == ("engine", 0)
    assert config.model_transaction_policy.decoupled
    assert [tensor.optional for tensor in config.input] == [False, True]


def test_the_last_response_is_final_and_may_have_an_output_of_rank_0(client):
    with Stream(client) as stream:
        stream.send("first", prompt("a b", stream=np.array([True])))
        responses = stream.collect()
    assert [outputs["text_output"][0] for outputs in responses] == [b"a", b"b"]
    assert responses[1]["num_input_tokens"].item() == 2


def test_the_generate_routes_work(server):
    web, body = Web(server.http_address), {"text_input": "a b", "stream": True}
    events = web.post("/v2/models/first/generate_stream", body).events()
    assert [(e["text_output"], e["num_input_tokens"]) for e in events] == [("a", 2), ("b", 2)]
    reply = web.post("/v2/models/first/generate", {"text_input": "a", "parameters": {"n": 1}})
    assert json.loads(reply.json()["text_output"])["parameters"] == {"n": 1}


def test_a_thread_sees_the_cancel(server, client):
    with Stream(client) as stream:
        stream.send("first", prompt("wait"))
        assert to_arrays(stream.receive())["text_output"][0] == b"begun"
    server.wait_for_log("saw the cancel")


def test_metrics_may_have_a_colon_in_their_names(server, client):
    surroundings(client, "counted")
    assert metric(server, "engine:prompt_tokens_total", model="counted") == 1
    assert metric(server, "engine:running", model="counted") == 1
    buckets = [
        metric(server, "engine:first_token_seconds_bucket", model="counted", le=le)
        for le in ("0.5", "2")
    ]
    assert buckets == [0, 1]


def test_a_model_fails_a_request_and_unloads_itself(server, client):
    reply = Web(server.http_address).post(
        "/v2/models/failing/generate", {"text_input": "unhealthy"}
    )
    assert reply.refusal() == (503, "the engine is down")
    server.wait_for_log("went on after unloading itself")
    server.wait_for_log("finalized failing")
    eventually(lambda: states(client, "failing") == {"1": ("UNAVAILABLE", "unloaded")})


def test_a_backend_without_a_script_says_where_that_would_be(backends, client):
    assert f"there is no script {backends}/engnie/model.py" in reason(client, "misspelled", "")
    assert "did you mean 'engine'?" in reason(client, "misspelled", "")
    assert "is not supported" in reason(client, "outside", "")


def test_a_tensorrt_plan_points_to_onnx(client):
    assert "serve the ONNX file that the plan was built from" in reason(client, "plan", "")


def test_check_knows_the_script(server, backends):
    model = server.repository.path / "first"
    assert "no problems" in run("check", model, "--backend-directory", backends).stdout
    assert "--backend-directory" in run("check", model, status=1).stdout
