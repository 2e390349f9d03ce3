"""`RemoteModel` and `AsyncRemoteModel` calls to a real server, over gRPC and HTTP."""

import asyncio
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from tritonclient.utils import triton_to_np_dtype

from inferlane_client import (
    AsyncRemoteModel,
    Cancelled,
    DeadlineExceeded,
    InvalidRequest,
    ModelError,
    NotFound,
    RemoteModel,
    Unavailable,
)
from tests.clients import models
from tests.support.clients import floats
from tests.support.gates import unique, wait_for_line
from tests.support.models import ADD_ONE, X_TO_Y

FLAGS = ("--grpc-header-forward-pattern=^x-", "--http-header-forward-pattern=^x-")


def build(repository):
    models.add_call_models(repository)
    repository.add("two versions", config=X_TO_Y + "version_policy { all {} }")
    repository.add("two versions", ADD_ONE.replace("+ 1", "+ 2"), None, version=2)


def test_every_datatype_comes_back_as_it_went(connect):
    sent = {
        name: np.arange(6).reshape(2, 3).astype(triton_to_np_dtype(name))
        for name in models.DATATYPES[:-1]
    }
    sent["BYTES"] = np.array([[b"", b"\xff\0"]], object)
    outputs = connect("echo")(**sent)
    assert outputs.names == tuple(f"{name}_out" for name in models.DATATYPES)
    for name, array in sent.items():
        assert_array_equal(outputs[f"{name}_out"], array, strict=True)
        assert outputs[f"{name}_out"].flags.writeable


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=np.int32).reshape(2, 3).T[::-1],
        np.arange(6, dtype=">i4").reshape(2, 3),
        np.empty((0, 3), np.int32),
        np.arange(2 << 20, dtype=np.int32).reshape(2, -1),
    ],
    ids=["strided", "big-endian", "empty", "8 MiB"],
)
def test_any_layout_of_an_array_keeps_its_values(connect, array):
    outputs = connect("echo")(INT32=array)
    assert_array_equal(outputs["INT32_out"], array)
    assert outputs["BOOL_out"] is None


def test_inputs_go_by_position_or_name_and_outputs_come_in_the_models_order(connect):
    model = connect("arithmetic")
    a, b = floats(5), floats(3)
    for total, difference in (model(a, b), model(a, B=b), model(B=b, A=a)):
        assert (total.tolist(), difference.tolist()) == ([8], [2])
    assert model.options(outputs=["DIFFERENCE"])(a, b).tolist() == [2]


def test_torch_tensors_give_torch_tensors(connect):
    result = connect("add_one")(torch.arange(4.0, requires_grad=True)[::2])
    torch.testing.assert_close(result, torch.tensor([1.0, 3.0]))


def test_strings_give_strings(connect):
    model = connect("words")
    assert model("ça va") == ("ÇA VA", [["ça", "va"]])
    assert model("one") == ("ONE", [["one"]])
    assert model(["a", "b"])["UPPER"] == ["A", "B"]
    assert model(["a"])["UPPER"] == ["A"]
    assert model(b"a\0")["UPPER"] == b"A\0"
    assert_array_equal(model(np.array([["a"]]))["UPPER"], np.array([[b"A"]], object), strict=True)


def test_python_numbers_take_the_models_type(connect):
    assert_array_equal(connect("add_one")([1, 2.5]), floats(2, 3.5), strict=True)
    assert_array_equal(connect("echo")(UINT8=255)["UINT8_out"], np.uint8([[255]]), strict=True)


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "message"),
    [
        ("add_one", [np.ones(1)], {}, "expected FP32, got FP64; convert it to float32"),
        ("add_one", ["text"], {}, "input 'X' of model 'add_one': expected FP32, got BYTES"),
        ("add_one", [np.ones(1, complex)], {}, "no type for complex128"),
        ("add_one", [object()], {}, "got object"),
        ("add_one", [[[1], [2, 3]]], {}, "inhomogeneous"),
        ("add_one", [1, 2], {}, "has the inputs ['X'], got 2 values"),
        ("add_one", [1], {"X": 1}, "by position and by name"),
        ("add_one", [], {"x": 1}, "has no input 'x'; it has ['X']"),
        ("add_one", [np.ones((2, 2), np.float32)], {}, "unexpected shape for input 'X'"),
        ("arithmetic", [1], {}, "'B'"),
        ("echo", [], {"UINT8": [256]}, "UINT8 holds only 0 to 255"),
        ("echo", [], {"INT32": [1.5]}, "expected INT32, got FP64"),
        ("echo", [], {"BYTES": ["a", 1]}, "expected str or bytes elements, got int"),
    ],
)
def test_a_wrong_input_is_named(connect, name, args, kwargs, message):
    with pytest.raises(InvalidRequest, match=re.escape(message)):
        connect(name)(*args, **kwargs)


def test_options_reach_the_model_and_leave_the_original_alone(connect):
    model = connect("probe", headers={"X-Tenant": "a"})
    given = {"flag": True, "count": -1, "big": 1 << 63, "ratio": 0.5, "text": "é"}
    outputs = model.options(parameters=given, headers={"x-trace": "b"}).infer({"X": 1})
    assert json.loads(outputs["SEEN"][0]) == {**given, "x-tenant": "a", "x-trace": "b"}
    assert outputs.parameters == {"cost": 3}
    assert json.loads(model(1)[0]) == {"x-tenant": "a"}


def test_errors_have_the_servers_message(connect):
    with pytest.raises(ModelError, match="ValueError: déjà vu"):
        connect("probe").options(parameters={"fail": "déjà vu"})(1)
    with pytest.raises(NotFound, match="'absent' is not found"):
        connect("absent")


def test_a_deadline_ends_the_call_and_cancels_it(server, connect):
    name = unique("late")
    with pytest.raises(DeadlineExceeded):
        connect("probe").options(timeout=1, parameters={"hold": name})(1)
    wait_for_line(server, f"cancelled {name}.")


def test_the_url_chooses_a_version(connect):
    paths = {"two%20versions": 2, "two versions/1": 1, "v2/models/two%20versions/versions/1": 1}
    assert {path: connect(path)(0).item() for path in paths} == paths


def test_a_url_without_a_name_needs_a_server_with_one_model(url):
    with pytest.raises(InvalidRequest, match=r"several models.*'add_one'"):
        RemoteModel(url)


def test_the_only_ready_model_is_chosen_and_a_stopped_server_is_unavailable(repository, serve):
    repository.add("a_broken", "raise ValueError")
    repository.add("working")
    server = serve("--exit-on-error=false")
    with (
        RemoteModel(f"grpc://{server.address}") as grpc,
        RemoteModel(f"http://{server.http_address}/") as http,
    ):
        assert [(m.metadata.name, m(1).item()) for m in (grpc, http)] == [("working", 2)] * 2
        server.stop()
        for model in (grpc, http):
            with pytest.raises(Unavailable):
                model(1)


def test_sequences_keep_their_state_apart(connect):
    model = connect("total")
    first, second = model.sequence(), model.sequence("named")
    totals = [first(1), second(10), first(2), second.end(20), first.end(3), first.end(4)]
    assert [total.item() for total in totals] == [1, 10, 3, 30, 6, 4]


def test_threads_share_a_model(connect):
    model = connect("add_one")
    with ThreadPoolExecutor(4) as threads:
        assert [y.item() for y in threads.map(model, range(40))] == list(range(1, 41))


def test_closing_ends_a_waiting_call_and_refuses_later_ones(server, connect):
    name, model = unique("closed"), connect("probe")
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(model.options(parameters={"hold": name}), 1)
        wait_for_line(server, f"holding {name}.")
        model.close()
        assert isinstance(waiting.exception(), Cancelled)
    with pytest.raises(Cancelled, match="closed"):
        model(1)
    wait_for_line(server, f"cancelled {name}.")


def run(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    return done.returncode, done.stdout, done.stderr


def test_a_script_imports_no_torch_or_server_and_ends_quietly_without_closing(url):
    script = """
import sys
from inferlane_client import RemoteModel
model = RemoteModel(sys.argv[1])
print(model(1), {"torch", "inferlane"} & set(sys.modules))
"""
    assert run(script, f"{url}/add_one") == (0, "[2.] set()\n", "")


def test_a_forked_child_can_use_an_http_model(server):
    script = """
import os, sys
from inferlane_client import RemoteModel
model = RemoteModel(sys.argv[1], timeout=30)
if not os.fork():
    os._exit(int(model(6).item()))
print(os.waitstatus_to_exitcode(os.wait()[1]), model(1))
"""
    assert run(script, f"http://{server.http_address}/add_one")[:2] == (0, "7 [2.]\n")


def test_asyncio_calls_run_together(url):
    async def main():
        model = AsyncRemoteModel(f"{url}/add_one")
        results = await asyncio.gather(*map(model, range(20)))
        assert [result.item() for result in results] == list(range(1, 21))
        await model.aclose()
        with pytest.raises(Cancelled):
            await model(1)
        async with AsyncRemoteModel(f"{url}/total") as total:
            assert total.metadata.inputs == (("X", "FP32", (-1, -1)),)
            sequence = total.sequence()
            assert [(await sequence(1)).item(), (await sequence.end(2)).item()] == [1, 3]

    asyncio.run(main())


def test_asyncio_errors_deadlines_and_cancellation(server, url):
    async def main():
        with pytest.raises(NotFound):
            await AsyncRemoteModel(f"{url}/absent").__aenter__()
        async with AsyncRemoteModel(f"{url}/probe") as model:
            with pytest.raises(ModelError, match="no luck"):
                await model.options(parameters={"fail": "no luck"}).infer({"X": 1})
            with pytest.raises(DeadlineExceeded):
                await model.options(timeout=0.2, parameters={"hold": "late"})(1)
            name = unique("task")
            task = asyncio.create_task(model.options(parameters={"hold": name})(1))
            await asyncio.to_thread(wait_for_line, server, f"holding {name}.")
            task.cancel()
            await asyncio.to_thread(wait_for_line, server, f"cancelled {name}.")
            assert task.cancelled()

    asyncio.run(main())
