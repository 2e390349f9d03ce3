"""Large JSON is read and written outside the event loop."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.server.transports.grpc.models import add_echo
from tests.support.front_ends import suspended
from tests.support.gates import is_gone
from tests.support.server import PATIENCE, eventually
from tests.support.web import Web, tensor

VALUES = list(range(300_000))  # over 1 MiB, both as JSON and as a tensor
LARGE = tensor("INT32", "INT32", [1, len(VALUES)], VALUES)
SMALL = {"inputs": [tensor("INT32", "INT32", [1, 1], [1])]}
BINARY = tensor("INT32", "INT32", [1, len(VALUES)], binary_data_size=4 * len(VALUES))
CALLS = {
    "infer": lambda web: web.infer("echo", {"inputs": [LARGE]}),
    "answer": lambda web: web.infer_binary(
        "echo", {"inputs": [BINARY]}, np.int32(VALUES).tobytes()
    ),
    "generate": lambda web: web.post("/v2/models/echo/generate", {"INT32": VALUES}),
    "index": lambda web: web.post("/v2/repository/index", {"unknown": "a" * (2 << 20)}),
}


def build(repository):
    add_echo(repository)


@pytest.fixture
def web(server):
    return Web(server.http_address)


def started_helpers(server):
    def one_for_each():
        assert CALLS["index"](Web(server.http_address)).status == 200
        found = server.json_helpers()
        return len(found) == (len(server.front_ends()) or 1) and found

    return eventually(one_for_each)


def test_the_values_arrive_beside_binary_ones(web):
    inputs = [LARGE, tensor("INT8", "INT8", [1, 1], binary_data_size=1)]
    outputs = [{"name": "OUT_INT32"}, {"name": "OUT_INT8", "parameters": {"binary_data": True}}]
    reply = web.infer_binary("echo", {"id": "a", "inputs": inputs, "outputs": outputs}, b"\7")
    assert (reply.json()["id"], reply.tail()) == ("a", b"\7")
    assert reply.json()["outputs"][0]["data"] == VALUES
    assert CALLS["generate"](web).json()["OUT_INT32"] == VALUES


def test_a_mistake_is_named_as_in_small_json(web):
    status, text = web.post("/v2/models/echo/generate", {"INT32": [*VALUES, "a"]}).refusal()
    assert (status, text) == (
        400,
        "Unable to parse INT32 input 'INT32': expected integers, got \"a\"",
    )


@pytest.mark.parametrize("name", CALLS)
def test_probes_and_other_requests_do_not_wait_for_it(server, web, name):
    assert CALLS[name](web).status == 200
    with ThreadPoolExecutor() as threads:
        with contextlib.ExitStack() as exits:
            for helper in started_helpers(server):
                exits.enter_context(suspended(helper))  # which stands for JSON that takes for ever
            call = threads.submit(CALLS[name], web)
            with pytest.raises(TimeoutError):
                call.result(0.2)
            assert web.get("/v2/health/live").status == 200
            assert web.infer("echo", SMALL).data() == {"OUT_INT32": [1]}
        assert call.result(PATIENCE).status == 200


def test_the_process_is_replaced_if_it_dies(server, web):
    for helper in started_helpers(server):
        helper.kill()
    assert CALLS["index"](web).status in (200, 503)  # it may not be quite dead yet
    assert CALLS["index"](web).status == 200
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_the_process_ends_with_the_server(serve):
    server = serve()
    helpers = started_helpers(server)
    server.process.kill()
    eventually(lambda: all(map(is_gone, helpers)))
