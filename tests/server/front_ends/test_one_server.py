"""Three front ends are one server, whichever of them a client reaches."""

import contextlib
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import shared_memory

from tests.support.clients import Stream, floats, infer, infer_later, to_inputs
from tests.support.control import EXPLICIT, Traffic, answer, constant, write
from tests.support.front_ends import clients_by_front_end, suspended
from tests.support.gates import GATE, GATE_CONFIG, ONE, Held, failure
from tests.support.metrics import counts, metric
from tests.support.models import X_TO_Y, parameter
from tests.support.server import PATIENCE, Server, eventually, label_of
from tests.support.web import Web

FLAGS = ("--front-ends=3", EXPLICIT, "--load-model=*", "--allow-client-shm=true")
SUM = """
class TritonPythonModel:
    total = 0

    def execute(self, requests):
        self.total = self.total + get(requests[0], "X")
        return [reply(Y=self.total)]
"""


def build(repository):
    repository.add("add")
    repository.add("counted")
    repository.add("sum", SUM, X_TO_Y + "sequence_batching { }")
    repository.add("narrow", GATE, GATE_CONFIG + parameter("inferlane.max_queue_bytes", 4))


@pytest.fixture(scope="module")
def by_process(server):
    with clients_by_front_end(server) as found:
        assert len(found) == 3
        yield found


@pytest.fixture
def clients(by_process):
    return list(by_process.values())


def test_a_model_has_one_worker_and_one_set_of_statistics(server, clients):
    for client in clients:
        assert infer(client, "counted", ONE)["Y"] == 2
    assert [counts(client, "counted")["success"] for client in clients] == [3] * 3
    assert metric(server, "nv_inference_request_success", model="counted") == 3
    assert [label_of(worker) for worker in server.workers()].count("counted") == 1


def test_a_large_tensor_does_not_pass_through_the_scheduler(server, clients):
    def resident_shared_bytes():
        with open(f"/proc/{server.process.pid}/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if "RssShmem" in line)

    x = np.arange(2 << 20, dtype=np.float32)
    before = resident_shared_bytes()
    for client in clients:
        assert np.array_equal(infer(client, "add", {"X": x})["Y"], x + 1)
    assert resident_shared_bytes() == before


def test_a_sequence_moves_between_front_ends(clients):
    totals = [
        infer(client, "sum", ONE, sequence_id=7, sequence_start=n == 0, sequence_end=n == 2)["Y"]
        for n, client in enumerate(clients)
    ]
    assert totals == [1, 2, 3]


def test_one_queue_refuses_on_every_front_end_in_the_usual_form(server, clients):
    held = Held(server, server.repository, "narrow")
    for client in clients:
        code, message = failure(infer, client, "narrow", ONE)
        assert (code, message[:26]) == ("UNAVAILABLE", "Exceeds maximum queue size")
    with Stream(clients[0], headers={"triton_grpc_error": "true"}) as stream:
        stream.send("narrow", ONE)
        assert "Exceeds maximum queue size" in failure(stream.receive)[1]
        stream.send("add", ONE)
        assert stream.collect() == [{"Y": 2}]
    reply = Web(server.http_address).post("/v2/models/narrow/generate_stream", {"X": [1]})
    assert reply.refusal()[0] == 503
    assert held.release()["Y"] == 2


def test_a_region_that_one_front_end_registers_serves_on_another(clients):
    key = f"/inferlane-test-{uuid.uuid4().hex}"
    region = shared_memory.create_shared_memory_region("both", key, 8)
    try:
        shared_memory.set_shared_memory_region(region, [floats(41)])
        clients[0].register_system_shared_memory("both", key, 8)
        x, y = triton.InferInput("X", [1], "FP32"), triton.InferRequestedOutput("Y")
        x.set_shared_memory("both", 4)
        y.set_shared_memory("both", 4, 4)
        clients[1].infer("add", [x], outputs=[y])
        assert shared_memory.get_contents_as_numpy(region, np.float32, [2]).tolist() == [41, 42]
        clients[2].unregister_system_shared_memory("both")
        assert failure(clients[1].infer, "add", [x], outputs=[y])[0] == "NOT_FOUND"
    finally:
        shared_memory.destroy_shared_memory_region(region)


def test_log_settings_are_the_same_on_every_front_end(clients):
    clients[0].update_log_settings({"log_verbose_level": 3})
    assert clients[1].get_log_settings().settings["log_verbose_level"].uint32_param == 3
    clients[2].update_log_settings({"log_verbose_level": 0})


def test_a_load_returns_only_when_every_front_end_has_it(server, by_process, clients):
    write(server.repository, "late", constant(1))
    with ThreadPoolExecutor() as threads:
        with suspended(list(by_process)[2]):
            loading = threads.submit(clients[0].load_model, "late")
            eventually(lambda: clients[1].is_model_ready("late"))
            assert not loading.done()
        loading.result(PATIENCE)
    assert [answer(client, "late") for client in clients] == [1] * 3
    clients[1].unload_model("late")
    assert [failure(answer, client, "late")[0] for client in clients] == ["NOT_FOUND"] * 3


def test_an_old_load_serves_until_no_front_end_can_name_it(server, by_process, clients):
    """A front end that is behind labels its answer with the version that it knows."""
    write(server.repository, "raced", constant(1))
    clients[0].load_model("raced")
    write(server.repository, "raced", constant(2), version=2)

    def label_and_answer(client):
        result = client.infer("raced", to_inputs(ONE), client_timeout=PATIENCE)
        return result.get_response().model_version, result.as_numpy("Y").item()

    asks = [lambda _, client=client: label_and_answer(client) for client in clients]
    with Traffic(server, *asks) as traffic, ThreadPoolExecutor() as threads:
        traffic.wait_for(("1", 1))
        finalized = server.log.count("[raced] finalized 1")
        with suspended(list(by_process)[2]):
            loading = threads.submit(clients[0].load_model, "raced")
            eventually(lambda: clients[1].is_model_ready("raced", "2"))
            assert infer_later(clients[1], "raced", ONE).result(PATIENCE)["Y"] == 2
            assert server.log.count("[raced] finalized 1") == finalized
        loading.result(PATIENCE)
        traffic.wait_for(("2", 2))
    assert traffic.outcomes.keys() == {("1", 1), ("2", 2)}
    server.wait_for_log(r"\[raced\] finalized 1", finalized + 1)


@pytest.mark.parametrize("front_ends", [1, 2])
@pytest.mark.parametrize("kind", ["gRPC", "HTTP"])
def test_a_second_server_on_the_port_is_refused(server, repository, kind, front_ends):
    address = server.address if kind == "gRPC" else server.http_address
    flags = (f"--{kind.lower()}-port={address.rpartition(':')[2]}", f"--front-ends={front_ends}")
    with Server(repository.path, *flags) as second:
        assert second.wait() == 1
        assert f"cannot listen for {kind} on {address}" in second.log


def test_a_given_port_is_shared_and_a_unix_socket_has_the_first_front_end(
    serve, repository, tmp_path_factory
):
    repository.add("add")
    # A connection that the earlier server closed leaves the port in TIME_WAIT.
    with socket.create_server(("127.0.0.1", 0)) as earlier:
        port = earlier.getsockname()[1]
        with contextlib.closing(socket.create_connection(("127.0.0.1", port))):
            earlier.accept()[0].close()
    path = tmp_path_factory.mktemp("s") / "http"
    server = serve("--front-ends=2", f"--grpc-port={port}", f"--http-address=unix:{path}")
    assert "only front end 1 serves HTTP" in server.log
    with clients_by_front_end(server) as clients:
        assert [answer(client, "add") for client in clients.values()] == [2, 2]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(path))
        connection.sendall(b"GET /v2/health/ready HTTP/1.1\r\nHost: a\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 200"
    assert server.stop() == 0
    assert not path.exists()


def test_a_lone_front_end_is_the_servers_own_process(serve):
    server = serve("--front-ends=1")
    held = [each for each in psutil.net_connections("tcp") if each.pid == server.process.pid]
    ports = {str(each.laddr.port) for each in held if each.status == psutil.CONN_LISTEN}
    assert {address.rpartition(":")[2] for address in (server.address, server.http_address)} < ports
    assert not server.front_ends()
