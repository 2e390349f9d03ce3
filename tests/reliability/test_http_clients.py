"""HTTP clients that read nothing, or say nothing."""

import contextlib
import itertools
import json

import psutil
import pytest

from tests.support.gates import wait_for_line
from tests.support.memory import MB, memory_of
from tests.support.models import DECOUPLED, inp, out, step
from tests.support.server import eventually
from tests.support.web import JSON_SIZE, Web, tensor
from tests.worker.runtimes.hosted.scripts import add_script, script

pytestmark = pytest.mark.slow

# Sends N responses of a megabyte, and keeps count in a file.
FIREHOSE = """
class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            for number in range(get(request, "N")[0]):
                (HERE / "sent").write_text(str(number))
                sender.send(reply(TEXT=np.array([b"%10d" % number * 100_000], object)))
                if request.is_cancelled():
                    print("firehose cancelled.")
                    break
            sender.send(flags=FINAL)
"""
HOSTED_FIREHOSE = """
class Api(ls.LitAPI):
    def predict(self, request):
        try:
            for number in range(request["N"]):
                (HERE / "sent").write_text(str(number))
                yield {"TEXT": "%10d" % number * 100_000}
        except GeneratorExit:
            print("hosted cancelled.", flush=True)

    def encode_response(self, outputs):
        yield from outputs
"""
ECHO = """
class TritonPythonModel:
    def execute(self, requests):
        return [reply(TEXT=get(request, "X")) for request in requests]
"""
BULK = """
class TritonPythonModel:
    def execute(self, requests):
        return [reply(Y=np.ones(get(request, "N")[0], np.uint8)) for request in requests]
"""
N, TEXT = inp("N", "INT32", [1]), out("TEXT", "BYTES", [1])
STREAMS = {
    "/v2/models/firehose/generate_stream": "firehose",
    "/v2/models/piped/generate_stream": "firehose",
    "/predict": "hosted",
}


def build(repository):
    repository.add("firehose", FIREHOSE, N + TEXT + DECOUPLED)
    repository.add("echo", ECHO, inp("X", "BYTES", [1]) + TEXT)
    repository.add("bulk", BULK, N + out("Y", "UINT8"))
    steps = step("firehose", {"N": "N"}, {"TEXT": "T"}), step("echo", {"X": "T"}, {"TEXT": "TEXT"})
    repository.add_ensemble("piped", N + TEXT, *steps)
    server = "ls.LitServer(Api(stream=True), accelerator='cpu')"
    add_script(repository, "hosted", script(HOSTED_FIREHOSE, server))


def has_connection(server, client):
    held = psutil.Process(server.process.pid).connections()
    return any(connection.raddr == client.getsockname() for connection in held)


def ask_for_bulk(connection, size):
    body = {"inputs": [tensor("N", "INT32", [1], [size])]}
    body["parameters"] = {"binary_data_output": True}
    connection.request("POST", "/v2/models/bulk/infer", json.dumps(body))
    return connection.getresponse()


@pytest.mark.parametrize(("path", "model"), STREAMS.items())
def test_an_unread_gigabyte_waits_in_the_model_and_nothing_is_lost(server, path, model):
    web, before = Web(server.http_address), memory_of(server)
    sent = server.repository.path / model / "1" / "sent"
    with web.connect() as connection:
        connection.request("POST", path, json.dumps({"N": 1000}))
        with connection.getresponse() as response:
            seen = []

            def has_stopped():
                """Waiting announces nothing. Each look takes a turn of the server's loop."""
                assert web.get("/v2/health/live").status == 200
                seen.append(sent.read_text())
                return seen[-30:] == seen[-1:] * 30 and seen[-1]

            assert int(eventually(has_stopped)) < 100
            assert memory_of(server) - before < 200 * MB
            # One of them is read whole; the others, well past what was held for them.
            count = 1000 if "firehose" in path else 100
            for number, line in enumerate(itertools.islice(filter(bytes.strip, response), count)):
                assert b'"' + b"%10d" % number * 100_000 + b'"' in line
            assert number == count - 1
            assert memory_of(server) - before < 200 * MB


def test_an_idle_connection_does_not_keep_its_last_answer(server):
    web = Web(server.http_address)
    with contextlib.ExitStack() as connections:
        before = memory_of(server)
        for _ in range(20):
            response = ask_for_bulk(connections.enter_context(web.connect()), 20 * MB)
            assert len(response.read()) == 20 * MB + int(response.headers[JSON_SIZE])
        assert memory_of(server) - before < 200 * MB


def test_clients_that_never_read_or_never_ask_are_dropped_and_others_are_not(serve, repository):
    build(repository)
    server = serve("--stream-stall-timeout-secs=1")
    web = Web(server.http_address)
    with contextlib.ExitStack() as exits:
        kept, unread, *streams = (exits.enter_context(web.connect()) for _ in range(4))
        assert ask_for_bulk(kept, 1).read()
        exits.enter_context(ask_for_bulk(unread, 50 * MB))
        for connection, path in zip(streams, list(STREAMS)[1:], strict=True):
            connection.request("POST", path, json.dumps({"N": 1000}))
        silent, mumbling, to_metrics = (
            exits.enter_context(each.socket()) for each in (web, web, Web(server.metrics_address))
        )
        mumbling.sendall(b"POST /v2/models/bulk/infer HTTP/1.1\r\nHost: ")

        wait_for_line(server, "firehose cancelled.")
        wait_for_line(server, "hosted cancelled.")
        assert len(web.post("/v2/models/piped/generate_stream", {"N": 2}).events()) == 2
        assert [each.recv(1) for each in (silent, mumbling, to_metrics)] == [b""] * 3
        stalled = [connection.sock for connection in (unread, *streams)]
        eventually(lambda: not any(has_connection(server, each) for each in stalled), "the drops")
        assert ask_for_bulk(kept, 1).read()
    assert "Traceback" not in server.log
