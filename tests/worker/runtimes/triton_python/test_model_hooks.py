"""The hooks of `TritonPythonModel` other than a plain `execute`."""

import json

import pytest

from tests.support.clients import Stream, floats, infer_later
from tests.support.models import X_TO_Y, inp, out, parameter
from tests.support.server import PATIENCE

FLAGS = ["--exit-on-error=false"]

RECORDS_ARGS = """
class TritonPythonModel:
    def initialize(self, args):
        (HERE / args["model_instance_name"]).write_text(json.dumps([args, os.getpid()]))
"""
GROUPS = 'instance_group [{ count: 2 kind: KIND_CPU }, { name: "spare" kind: KIND_MODEL }]\n'
COMPLETES = """
class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        assert config.as_dict()["instance_group"][0]["count"] == 1
        config.add_input({"name": "X", "data_type": "TYPE_FP32", "dims": [np.int64(-1)]})
        config.add_input({"name": "Z", "data_type": "TYPE_BOOL", "dims": (1,), "optional": True})
        config.add_output({"name": "Y", "data_type": "TYPE_FP32", "dims": [-1]})
        config.set_max_batch_size(4)
        config.set_dynamic_batching()
        config.set_model_transaction_policy({"decoupled": True})
        return config

    def initialize(self, args):
        config = json.loads(args["model_config"])
        assert pb_utils.using_decoupled_model_transaction_policy(config)
        self.rows = config["dynamic_batching"]["preferred_batch_size"][0]

    def execute(self, requests):
        for request in requests:
            request.get_response_sender().send(reply(Y=get(request, "X") * self.rows))
            request.get_response_sender().send(flags=FINAL)
"""
FORGETS_TO_RETURN = """
class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.set_max_batch_size(4)
"""
BAD_INITIALIZE = """
class TritonPythonModel:
    def initialize(self, args):
        never_defined

    def finalize(self):
        print("finalize ran")
"""
ASYNC = """
import asyncio

class TritonPythonModel:
    running = 0
    loops = set()

    async def execute(self, requests):
        self.running += 1
        self.loops.add(asyncio.get_running_loop())
        await asyncio.sleep(0.005)
        on_main = threading.current_thread() is threading.main_thread()
        facts = np.array([self.running, len(self.loops), on_main], np.float32)
        self.running -= 1
        return [reply(Y=facts)]

    async def is_ready(self):
        return not (HERE / "down").exists()
"""
PROBED = """
class TritonPythonModel:
    def is_ready(self):
        state = HERE / "state"
        return json.loads(state.read_text()) if state.exists() else True

    def execute(self, requests):
        print("execute has begun")
        wait_for_file("go")
        return [reply(Y=get(requests[0], "X"))]
"""
FINALIZES = """
import atexit

atexit.register(print, "atexit ran")

class TritonPythonModel:
    def finalize(self):
        pb_utils.Logger.log_info("finalize ran")
"""
BAD_FINALIZE = """
class TritonPythonModel:
    def finalize(self):
        never_defined
"""


def build(repository):
    repository.add("plain", RECORDS_ARGS, X_TO_Y + parameter("colour", "red"), version=3)
    repository.add("grouped", RECORDS_ARGS, X_TO_Y + GROUPS)
    repository.add("completes", COMPLETES, None)
    repository.add("contradicts", COMPLETES, inp("X", "INT8") + out("Y"))
    repository.add("forgets_to_return", FORGETS_TO_RETURN)
    repository.add("bad_initialize", BAD_INITIALIZE)
    repository.add("bad_syntax", "def broken(:")
    repository.add("no_class", "")
    repository.add("async", ASYNC)
    repository.add("probed", PROBED)


def test_initialize_gets_seven_strings(server):
    folder = server.repository.path / "plain"
    args, _ = json.loads((folder / "3" / "plain_0").read_text())
    config = json.loads(args.pop("model_config"))
    assert args == {
        "model_name": "plain",
        "model_version": "3",
        "model_repository": str(folder),
        "model_instance_kind": "CPU",
        "model_instance_device_id": "0",
        "model_instance_name": "plain_0",
    }
    assert config["parameters"] == {"colour": {"string_value": "red"}}
    assert config["version_policy"] == {"latest": {"num_versions": 1}}
    assert (config["max_batch_size"], config["default_model_filename"]) == (0, "model.py")
    assert not {"dynamic_batching", "model_transaction_policy"} & config.keys()
    assert config["input"] == [
        {
            "name": "X",
            "data_type": "TYPE_FP32",
            "format": "FORMAT_NONE",
            "dims": [-1],
            "is_shape_tensor": False,
            "allow_ragged_batch": False,
            "optional": False,
            "is_non_linear_format_io": False,
        }
    ]


def test_each_instance_has_a_name_a_kind_and_a_process(server):
    folder = server.repository.path / "grouped" / "1"
    names = ["grouped_0_0", "grouped_0_1", "spare_0"]
    records = [json.loads((folder / name).read_text()) for name in names]
    assert [args["model_instance_kind"] for args, _ in records] == ["CPU", "CPU", "MODEL"]
    assert len({pid for _, pid in records}) == 3


def test_auto_complete_config_stands_in_for_the_file(client):
    config = client.get_model_config("completes").config
    assert [(x.name, x.dims, x.optional) for x in config.input] == [
        ("X", [-1], False),
        ("Z", [1], True),
    ]
    with Stream(client) as stream:
        stream.send("completes", {"X": floats([2])})
        assert stream.collect() == [{"Y": 8}]


@pytest.mark.parametrize(
    ("model", "phrase"),
    [
        ("contradicts", "ValueError: input 'X' has data_type TYPE_INT8 in the config file"),
        ("forgets_to_return", "auto_complete_config must return the ModelConfig"),
        ("bad_initialize", "NameError: name 'never_defined' is not defined"),
        ("bad_syntax", "SyntaxError"),
        ("no_class", "defines no class named TritonPythonModel"),
    ],
)
def test_a_failing_hook_fails_the_load_with_its_reason(server, client, model, phrase):
    (entry,) = [x for x in client.get_model_repository_index().models if x.name == model]
    assert entry.state == "UNAVAILABLE"
    assert phrase in entry.reason
    assert "finalize ran" not in server.log


def test_async_calls_take_turns_on_one_loop_off_the_main_thread(client):
    answers = [infer_later(client, "async", {"X": floats(0)}) for _ in range(10)]
    assert [answer.result(PATIENCE)["Y"].tolist() for answer in answers] == [[1, 1, 0]] * 10


def test_is_ready_may_be_async(server, client):
    assert client.is_model_ready("async")
    server.repository.touch("async", "down")
    assert not client.is_model_ready("async")


@pytest.mark.parametrize(
    ("state", "logged"), [("false", None), ("1", "must return a bool"), ("{", "JSONDecodeError")]
)
def test_only_true_from_is_ready_makes_a_model_ready(server, client, state, logged):
    file = server.repository.path / "probed" / "1" / "state"
    file.write_text(state)
    assert not client.is_model_ready("probed")
    if logged:
        server.wait_for_log(rf"\[probed\] is_ready failed: .*{logged}")
    file.unlink()
    assert client.is_model_ready("probed")


def test_is_ready_answers_while_execute_runs(server, client):
    answer = infer_later(client, "probed", {"X": floats(1)})
    server.wait_for_log("execute has begun")
    assert client.is_model_ready("probed")
    server.repository.touch("probed", "go")
    assert answer.result(PATIENCE) == {"Y": 1}


def test_finalize_runs_at_shutdown_and_an_error_in_it_is_only_logged(repository, serve):
    repository.add("good", FINALIZES)
    repository.add("bad", BAD_FINALIZE)
    server = serve()
    assert "finalize ran" not in server.log
    assert server.stop() == 0
    assert server.log.count("[good] finalize ran") == 1
    assert "[good] atexit ran" in server.log
    assert "[bad] finalize failed: NameError: name 'never_defined'" in server.log
