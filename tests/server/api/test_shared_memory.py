"""System shared memory, on both transports."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from tritonclient.utils import serialize_byte_tensor

from tests.server.transports.grpc.models import add_echo, add_reporter
from tests.support.clients import floats
from tests.support.gates import GATE, GATE_CONFIG, unique, wait_for_line
from tests.support.models import X_TO_Y, step
from tests.support.server import eventually
from tests.support.transports import LIBRARIES, Transport, shared_memory

FLAGS = ("--allow-client-shm",)
INVALID = "INVALID_ARGUMENT"


def build(repository):
    add_echo(repository)
    add_reporter(repository)
    repository.add("add", config=X_TO_Y + "response_cache { enable: true }")
    repository.add("gate", GATE, GATE_CONFIG)
    repository.add_ensemble("whole", X_TO_Y, step("add", {"X": "X"}, {"Y": "Y"}))


@pytest.fixture(params=LIBRARIES)
def transport(request):
    return Transport(request.param)


@pytest.fixture
def client(server, transport):
    with transport.connect(server) as client:
        yield client
        client.unregister_system_shared_memory()


@pytest.fixture
def memory(client):
    """The floats 0 to 7, of which 2 to 5 are the region "r"."""
    with shared_memory(32) as memory:
        memory.buf[:] = np.arange(8, dtype="f").tobytes()
        client.register_system_shared_memory("r", f"/{memory.name}", 16, 8)
        yield memory


def contents(memory):
    return np.frombuffer(bytes(memory.buf), "f").tolist()


def add(transport, client, source=("r", 8), target=("r", 8, 8), model="add", count=2, **options):
    inputs = [transport.shared_input("X", [count], *source)]
    return client.infer(model, inputs, outputs=[transport.shared_output("Y", *target)], **options)


@pytest.mark.parametrize("model", ["add", "whole"])
def test_both_offsets_count_and_nothing_else_is_written(transport, client, memory, model):
    result = add(transport, client, model=model)
    assert contents(memory) == [0, 1, 2, 3, 3, 4, 6, 7]
    output = result.get_output("Y")
    assert list(output["shape"] if transport.name == "http" else output.shape) == [2]


def test_each_request_reads_the_region_anew(transport, client, memory):
    for _ in range(3):
        add(transport, client, target=("r", 16))
    assert contents(memory) == [0, 1, 5, 6, 4, 5, 6, 7]


def test_shared_and_sent_tensors_mix(transport, client, memory):
    inputs = [transport.shared_input("A", [2], "r", 8), *transport.inputs({"B": floats(10, 20)})]
    outputs = [
        transport.shared_output("SUM", "r", 8),
        transport.library.InferRequestedOutput("SEEN"),
    ]
    assert b"shapes" in client.infer("reporter", inputs, outputs=outputs).as_numpy("SEEN")[0]
    assert contents(memory)[2:4] == [12, 23]


def test_large_strings(transport, client):
    data = serialize_byte_tensor(np.array([b"\xff" * (1 << 20), b""], object)).item()
    size = len(data)
    with shared_memory(2 * size) as memory:
        memory.buf[:size] = data
        client.register_system_shared_memory("s", memory.name, 2 * size)
        inputs = [transport.shared_input("BYTES", [1, 2], "s", size, datatype="BYTES")]
        client.infer(
            "echo", inputs, outputs=[transport.shared_output("OUT_BYTES", "s", size, size)]
        )
        assert bytes(memory.buf) == data * 2


@pytest.mark.parametrize("side", ["source", "target"])
@pytest.mark.parametrize(
    ("place", "code", "phrase"),
    [
        (("r", 8, 9), INVALID, "Invalid offset + byte size for shared memory region"),
        (("r", 2**63 - 1, 8), INVALID, "Invalid offset + byte size for shared memory region"),
        (("r", 8, 16), INVALID, "Invalid offset for shared memory region"),
        (("r", 8, -8), INVALID, "'shared_memory_offset' must be an integer >= 0"),
        (("r", -8), INVALID, "'shared_memory_byte_size' must be an integer >= 0"),
        (("s", 8), "NOT_FOUND", "Unable to find system shared memory region: 's'"),
    ],
)
def test_a_place_outside_the_region(transport, client, memory, side, place, code, phrase):
    with transport.refused(code, phrase):
        add(transport, client, **{side: place})
    assert contents(memory) == list(range(8))


def test_a_place_of_the_wrong_size(transport, client, memory):
    with transport.refused(INVALID, "Expected 8, got 12"):
        add(transport, client, source=("r", 12))
    with transport.refused(INVALID, "(7 bytes) should be at least 8 bytes"):
        add(transport, client, target=("r", 7))
    assert contents(memory) == list(range(8))


@pytest.mark.parametrize(("size", "offset"), [(33, 0), (1, 32), (2**64 - 1, 2), (2, 2**64 - 1)])
def test_a_region_outside_the_memory(transport, client, memory, size, offset):
    with transport.refused(INVALID, "do not fit in the 32 bytes"):
        client.register_system_shared_memory("s", memory.name, size, offset)
    with transport.refused("NOT_FOUND", "Unable to find system shared memory region: 's'"):
        client.get_system_shared_memory_status("s")


def test_a_name_is_registered_once(transport, client, memory):
    with transport.refused("ALREADY_EXISTS", "shared memory region 'r' already in manager"):
        client.register_system_shared_memory("r", memory.name, 8)


def test_a_key_names_shared_memory_and_nothing_else(transport, client, memory, tmp_path):
    (file := tmp_path / "file").write_bytes(bytes(8))
    link = Path(f"/dev/shm/{memory.name}-link")
    link.symlink_to(file)
    try:
        for key in (f"{memory.name}-absent", str(file), f"../..{file}", link.name, "", "..", "a\0"):
            with transport.refused(INVALID, "Unable to open shared memory region"):
                client.register_system_shared_memory("s", key, 8)
    finally:
        link.unlink()


@pytest.fixture
def held(server, transport, memory):
    """A request with its output in the region, held in its model. Call this to let it finish."""
    name = unique("hold")

    def call():
        with transport.connect(server) as client:
            add(transport, client, model="gate", request_id=name)

    def release():
        server.repository.touch("gate", name)
        future.result()

    with ThreadPoolExecutor() as pool:
        future = pool.submit(call)
        wait_for_line(server, f"gate began {name}.")
        yield release
        server.repository.touch("gate", name)


def test_unregistering_a_region_in_use(server, transport, client, memory, held):
    def is_open():
        return any(
            memory.name in file.path for file in psutil.Process(server.process.pid).open_files()
        )

    client.unregister_system_shared_memory("r")
    with transport.refused("NOT_FOUND", "Unable to find system shared memory region"):
        add(transport, client)
    with shared_memory(16) as successor:
        client.register_system_shared_memory("r", successor.name, 16)
        assert is_open()
        held()
        assert contents(successor) == [0] * 4
    assert contents(memory) == [0, 1, 2, 3, 3, 4, 6, 7]
    eventually(lambda: not is_open(), "the server to close the region")


def test_shrinking_a_region_in_use(transport, client, memory, held):
    os.truncate(f"/dev/shm/{memory.name}", 0)
    with transport.refused(INVALID, "has shrunk since it was registered"):
        held()
    with transport.refused(INVALID, "has shrunk since it was registered"):
        add(transport, client)


def test_it_is_off_unless_allowed(repository, serve):
    repository.add("add")
    server = serve()
    assert "system_shared_memory" not in server.client().get_server_metadata().extensions
    for transport in map(Transport, LIBRARIES):
        with transport.connect(server) as client, shared_memory(16) as memory:
            with transport.refused(INVALID, "--allow-client-shm"):
                client.register_system_shared_memory("r", memory.name, 16)
            with transport.refused(INVALID, "--allow-client-shm"):
                add(transport, client)
            client.unregister_system_shared_memory()
