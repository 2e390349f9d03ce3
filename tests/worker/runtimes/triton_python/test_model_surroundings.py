"""What a model finds around it: its imports, its process, its request and the log."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest

import triton_python_backend_utils as pb_utils
from tests.support.clients import floats, infer
from tests.support.inside import get, raised, reply
from tests.support.models import X_TO_Y, inp, out
from tests.support.scripted import add_scripted, evaluate, script

IMPORTS = """
import colorsys, common, helper
from . import helper as relative
from .tools.deep import DEPTH

# On Triton these do not exist until the import has ended.
AT_IMPORT = pb_utils.Tensor("T", np.zeros(1)), pb_utils.TritonError.INTERNAL
pb_utils.Logger.log_info("importing as " + __name__)

class TritonPythonModel:
    def execute(self, requests):
        facts = {
            "names": [__name__, __package__, relative.__name__],
            "file": __file__,
            "model_dir": pb_utils.get_model_dir(),
            "path": sys.path[-3:],
            "found": [helper.WHO, common.WHO, DEPTH, hasattr(colorsys, "rgb_to_hsv")],
        }
        return [reply(Y=np.array([json.dumps(facts)], np.object_))]
"""
POOLS = """
import multiprocessing

def double(value):
    return 2 * value

class TritonPythonModel:
    def execute(self, requests):
        method = json.loads(requests[0].parameters())["method"]
        with multiprocessing.get_context(method).Pool(1) as pool:
            return [reply(Y=np.array(pool.map(double, get(requests[0], "X"))))]
"""


def build(repository):
    add_scripted(repository, config=inp("TEXT", "BYTES", extra="optional: true"))
    for name in ("first", "second"):
        files = {
            "helper.py": f"WHO = 'version folder of {name}'",
            "tools/deep.py": "DEPTH = 2",
            "colorsys.py": "raise ImportError('the installed one must win')",
            "../helper.py": "raise ImportError('the version folder must win')",
            "../common.py": f"WHO = 'model folder of {name}'",
        }
        repository.add(name, IMPORTS, inp("X") + out("Y", "BYTES"), files=files)
    repository.add("pools", POOLS, X_TO_Y)


@pytest.mark.parametrize("name", ["first", "second"])
def test_a_model_imports_its_own_neighbours_as_on_triton(server, client, name):
    folder = server.repository.path / name
    assert json.loads(infer(client, name, {"X": floats(0)})["Y"][0]) == {
        "names": ["1.model", "1", "1.helper"],
        "file": str(folder / "1" / "model.py"),
        "model_dir": str(folder / "1"),
        "path": [str(folder / "1"), str(folder), ""],
        "found": [f"version folder of {name}", f"model folder of {name}", 2, True],
    }
    server.wait_for_log(rf"\[{name}\] importing as 1.model")


def test_the_process_has_the_servers_surroundings_and_none_of_its_libraries(client):
    def look(request):
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # raises off the main thread
        loaded = [name for name in ("grpc", "google.protobuf", "torch") if name in sys.modules]
        return sys.argv, os.getcwd(), os.environ["PATH"], loaded, sys.stdin.read()

    assert evaluate(client, look) == ([""], os.getcwd(), os.environ["PATH"], [], "")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_process_pool_runs_the_models_own_functions(client, method):
    outputs = infer(client, "pools", {"X": floats(1, 2)}, parameters={"method": method})
    assert outputs["Y"].tolist() == [2, 4]


def describe(request):
    parameters = json.loads(request.parameters())
    del parameters["script"], parameters["evaluate"]
    return {
        "ids": (request.request_id(), request.correlation_id(), request.flags()),
        "timeout": request.timeout(),
        "parameters": parameters,
        "outputs": request.requested_output_names(),
        "rest": (request.inputs(), request.is_cancelled(), request.trace().get_context()),
    }


def test_a_bare_request_has_defaults(client):
    assert evaluate(client, describe) == {
        "ids": ("", 0, 0),
        "timeout": 0,
        "parameters": {},
        "outputs": {"Y", "VALUE"},
        "rest": ([], False, None),
    }


@pytest.mark.parametrize("sequence", [7, "seven"])
def test_a_request_shows_what_its_client_set(client, sequence):
    options = {"sequence_id": sequence, "sequence_end": True, "timeout": 5_000_000, "priority": 1}
    facts = evaluate(client, describe, request_id="r", outputs=["VALUE"], **options)
    assert facts["ids"] == ("r", sequence, pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END)
    assert (facts["timeout"], facts["parameters"], facts["outputs"]) == (5_000_000, {}, {"VALUE"})


@pytest.mark.parametrize("size", [2, 100_000])
def test_an_input_is_one_writable_array_and_an_output_is_read_at_the_end(client, size):
    def execute(request):
        assert get(request, "X") is get(request, "X")
        response = pb_utils.InferenceResponse([pb_utils.Tensor("Y", get(request, "X"))])
        get(request, "X")[:] += 1
        return [response]

    outputs = infer(
        client, "scripted", {"X": np.ones(size, np.float32)}, parameters=script(execute)
    )
    assert outputs["Y"].tolist() == [2] * size


def test_text_arrives_as_objects_of_bytes(client):
    def look(request):
        return get(request, "TEXT")

    seen = evaluate(client, look, arrays={"TEXT": np.array(["é", "", "a\0"], np.object_)})
    assert (seen.dtype, seen.tolist()) == (object, ["é".encode(), b"", b"a\0"])


@pytest.mark.parametrize(
    ("elements", "dtype", "expected"),
    [
        ([b"a\0", "é", 1.5, None], "O", [b"a\0", "é".encode(), b"1.5", b"None"]),
        ([b"a\0", b"b\0c"], "S", [b"a", b"b\0c"]),
    ],
)
def test_text_leaves_as_bytes(client, elements, dtype, expected):
    def execute(request, elements, dtype):
        return [pb_utils.InferenceResponse([pb_utils.Tensor("VALUE", np.array(elements, dtype))])]

    outputs = infer(client, "scripted", {}, parameters=script(execute, elements, dtype))
    assert outputs["VALUE"].tolist() == expected


def test_model_control_is_refused(client):
    def attempt(request):
        return raised(pb_utils.load_model, "first"), raised(pb_utils.unload_model, "first")

    for refusal in evaluate(client, attempt):
        assert refusal.startswith("TritonModelException")
        assert "explicit model load / unload is not allowed" in refusal


def test_everything_that_a_model_writes_is_labelled_in_the_log(server, client):
    def execute(request):
        print("by print")
        print("by stderr", file=sys.stderr)
        os.write(1, b"by descriptor\n")
        subprocess.run(["echo", "by child"], check=True)
        logging.getLogger("theirs").error("by logging")
        warnings.warn("by warnings", stacklevel=1)
        print("by half a line", end="")
        return [reply(1)]

    infer(client, "scripted", {}, parameters=script(execute))
    for way in ("print", "stderr", "descriptor", "child", "logging", "warnings", "half a line"):
        server.wait_for_log(rf"\[scripted\] (.*: )?by {way}$")


def log_at_each_level(request):
    pb_utils.Logger.log_verbose("at verbose")
    pb_utils.Logger.log("at 100% default")
    pb_utils.Logger.log_warn("at warning")
    pb_utils.Logger.log(message="odd \udc80", level=pb_utils.Logger.WARNING)
    threading.Thread(target=pb_utils.Logger.log_error, args=["at error\nsecond line"]).start()


def test_the_logger_keeps_its_levels_and_labels_each_line(server, client):
    evaluate(client, log_at_each_level)
    server.wait_for_log(r"INFO +\[scripted\] at 100% default$")
    server.wait_for_log(r"WARNING +\[scripted\] at warning$")
    server.wait_for_log(r"WARNING +\[scripted\] odd \\udc80$")
    server.wait_for_log(r"ERROR +\[scripted\] at error\n.* ERROR +\[scripted\] second line$")
    assert "at verbose" not in server.log


def test_verbose_lines_appear_when_asked_for(repository, serve):
    add_scripted(repository)
    server = serve("--log-verbose=1")
    evaluate(server.client(), log_at_each_level)
    server.wait_for_log(r"DEBUG +\[scripted\] at verbose$")
