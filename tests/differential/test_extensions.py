"""Classification, forwarded headers, log settings and shared memory, on both transports."""

import numpy as np
import pytest

from tests.differential.models import classes, place, shared
from tests.differential.peer import reported, status
from tests.server.transports.grpc.models import A_AND_B
from tests.support.clients import floats
from tests.support.transports import shared_memory
from tests.support.wire import request

pytestmark = pytest.mark.external


@pytest.mark.parametrize("count", [1, 3, 99])
@pytest.mark.parametrize(
    ("model", "inputs", "output"),
    [
        ("labelled", {"X": floats([0.25, 3, 1, 2, 4], [9, -3, 8, 7, 1e20])}, "Y"),
        ("classifier", {"X": floats([0.25, 3, 1, 2, 4])}, "Y"),
        ("versioned", {"X": floats(1, 2)}, "Y"),
        ("echo", {"INT8": np.int8([[1, -128], [127, 0]])}, "OUT_INT8"),
        ("echo", {"UINT64": np.uint64([[0, 2**64 - 1]])}, "OUT_UINT64"),
        ("echo", {"FP64": np.float64([[0.1234567, -np.inf]])}, "OUT_FP64"),
    ],
)
def test_classification(agree, via, model, inputs, output, count):
    message = request(model, inputs, [classes(output, count)])
    assert agree(lambda peer: peer.infer(message, via))["outputs"][0][1] == "BYTES"


def test_forwarded_headers(agree, via):
    headers = {"x-team": "vision", "x-count": "1", "other": "no"}
    message = request("reporter", A_AND_B, parameters={"k": 1})
    seen = agree(lambda peer: reported(peer.infer(message, via, headers)))
    assert seen["parameters"] == {"k": 1, "x-team": "vision", "x-count": "1"}


def test_log_settings(agree):
    for settings in ({"log_warning": False, "log_format": "ISO8601"}, {"log_warning": True}):
        agree(lambda peer, settings=settings: peer.http("/v2/logging", settings))
        assert agree(lambda peer: peer.http("/v2/logging")).items() >= settings.items()
        agree(lambda peer: peer.call("LogSettings"))
    settings = {"log_format": {"string_param": "default"}}
    assert status(agree(lambda peer: peer.call("LogSettings", settings=settings))) == "OK"


def test_the_log_file_cannot_be_changed(agree):
    phrase = "log file location can not be updated through network protocol"
    settings = {"log_file": {"string_param": ""}}
    agree(lambda peer: peer.call("LogSettings", settings=settings), phrase)
    agree(lambda peer: peer.http("/v2/logging", {"log_file": ""}), phrase)


@pytest.fixture
def memory(agree, via):
    """The region "r"."""
    with shared_memory(16) as memory:
        fields = {"key": memory.name, "offset": 0, "byte_size": 16}
        assert agree(lambda peer: peer.register("r", via, **fields)) is None
        yield memory
        if via == "grpc":
            agree(lambda peer: peer.call("SystemSharedMemoryUnregister", name="r"))
        else:
            agree(lambda peer: peer.http("/v2/systemsharedmemory/unregister", b""))


def test_tensors_in_shared_memory(agree, via, memory):
    def ask(peer):
        memory.buf[:] = floats(1, 2, 0, 0).tobytes()
        return peer.infer(shared(place(8), place(8, 8)), via), bytes(memory.buf)

    assert agree(ask)[1] == floats(1, 2, 2, 3).tobytes()


def test_the_json_of_an_output_in_shared_memory(agree, memory):
    where = {"shared_memory_region": "r", "shared_memory_byte_size": 8}
    document = {
        "inputs": [{"name": "X", "datatype": "FP32", "shape": [2], "data": [1, 2]}],
        "outputs": [{"name": "Y", "parameters": where}],
    }
    assert "outputs" in agree(lambda peer: peer.http("/v2/models/versioned/infer", document))


@pytest.mark.parametrize(
    ("source", "target", "phrase"),
    [
        (place(8, 16), place(8), "Invalid offset for shared memory region"),
        (place(8, 9), place(8), "Invalid offset + byte size for shared memory region"),
        (place(8), place(8, 9), "Invalid offset + byte size for shared memory region"),
        (place(12), place(8), "input byte size mismatch for input 'X' for model 'versioned'"),
        (place(8, region="s"), place(8), "Unable to find"),
    ],
)
def test_bad_places(agree, via, memory, source, target, phrase):
    assert agree(lambda peer: peer.infer(shared(source, target), via), phrase).text == phrase


def test_a_name_is_registered_once(agree, via, memory):
    phrase = "shared memory region 'r' already in manager"
    fields = {"key": memory.name, "offset": 0, "byte_size": 8}
    assert agree(lambda peer: peer.register("r", via, **fields), phrase).text == phrase


@pytest.mark.parametrize(
    ("kind", "name", "phrase"),
    [
        *(("System", name, None) for name in ("", "r", "s")),
        *(("Cuda", "", None), ("Cuda", "s", "Unable to find cuda shared memory region: 's'")),
    ],
)
def test_status(agree, memory, kind, phrase, name):
    path = f"/v2/{kind.lower()}sharedmemory{name and '/region/'}{name}/status"
    agree(lambda peer: peer.call(f"{kind}SharedMemoryStatus", name=name), phrase)
    agree(lambda peer: peer.http(path), phrase)


def test_unregistering_an_unknown_region(agree):
    assert agree(lambda peer: peer.call("SystemSharedMemoryUnregister", name="s")) == {}
    assert agree(lambda peer: peer.http("/v2/systemsharedmemory/region/s/unregister", b"")) is None
