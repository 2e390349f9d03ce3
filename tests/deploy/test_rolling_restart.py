"""Two replicas behind Traefik, which checks their health and retries nothing."""

import contextlib
import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton
import yaml
from tritonclient.utils import InferenceServerException

from tests.support.clients import Stream, floats, infer
from tests.support.daemons import free_ports, running
from tests.support.models import DECOUPLED, X_TO_Y, out
from tests.support.server import PATIENCE, eventually

pytestmark = pytest.mark.external

CONFIG = X_TO_Y + out("BY", "BYTES")
ECHO = """
class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.01)
        return [reply(Y=get(r, "X"), BY=np.array([os.environ["NAME"]], object)) for r in requests]
"""
# Counts from X[0] up to X[1]. If that is negative, until the file "stop NAME" is there.
COUNT = """
def count(request):
    sender, name = request.get_response_sender(), os.environ["NAME"]
    number, end = get(request, "X")
    while number != end and not (end < 0 and (HERE / f"stop {name}").exists()):
        sender.send(reply(Y=np.array([number]), BY=np.array([name], object)))
        number += 1
        time.sleep(0.02)
    sender.send(flags=FINAL)


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            threading.Thread(target=count, args=(request,)).start()
"""


def traefik(folder, port, replicas):
    servers = [{"url": f"h2c://127.0.0.1:{replica}"} for replica in replicas]
    check = {"mode": "grpc", "interval": "200ms", "timeout": "5s"}
    routes = {
        "routers": {"all": {"rule": "PathPrefix(`/`)", "service": "pool"}},
        "services": {"pool": {"loadBalancer": {"servers": servers, "healthCheck": check}}},
    }
    (folder / "routes.yaml").write_text(yaml.safe_dump({"http": routes}))
    settings = {
        "global": {"checkNewVersion": False, "sendAnonymousUsage": False},
        "entryPoints": {"grpc": {"address": f"127.0.0.1:{port}"}},
        "providers": {"file": {"filename": str(folder / "routes.yaml")}},
    }
    (folder / "traefik.yaml").write_text(yaml.safe_dump(settings))
    return running(folder, "traefik", f"--configFile={folder / 'traefik.yaml'}")


def unary(client, number):
    answer = infer(client, "echo", {"X": floats(number)})
    assert answer["Y"] == [number]
    return answer["BY"][0].decode()


def streaming(client, number):
    with Stream(client) as stream:
        stream.send("count", {"X": floats(number, number + 10)})
        answers = stream.collect()
    assert [answer["Y"][0] for answer in answers] == list(range(number, number + 10))
    return answers[0]["BY"][0].decode()


class Load:
    """Clients that each keep one connection. The first failure ends the test."""

    def __init__(self, address):
        self._served = [(call, Counter()) for call in (unary, unary, streaming, streaming)]
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(len(self._served))
        self._runs = [self._pool.submit(self._run, address, *each) for each in self._served]

    def wait_until_served_by(self, name):
        def is_served():
            for run in self._runs:
                assert not run.done(), run.result()
            return all(served[name] >= 2 for _, served in self._served)

        eventually(is_served, f"answers from {name}")

    def close(self):
        self._stop.set()
        self._pool.shutdown()
        for run in self._runs:
            run.result()
        print(self._served)

    def _run(self, address, call, served):
        with triton.InferenceServerClient(address) as client:
            for number in itertools.takewhile(lambda _: not self._stop.is_set(), range(100_000)):
                served[call(client, number)] += 1


@contextlib.contextmanager
def long_stream(address, name):
    """One that the named replica serves. Its first number has been read."""
    with triton.InferenceServerClient(address) as client:
        for _ in range(100):
            with Stream(client) as stream:
                stream.send("count", {"X": floats(0, -1)})
                if stream.receive().as_numpy("BY")[0].decode() == name:
                    yield stream
                    return
    pytest.fail(f"no stream reached {name}")


def is_ready(client):
    with contextlib.suppress(InferenceServerException):
        return client.is_server_ready(client_timeout=PATIENCE)
    return False


def test_no_request_is_lost(repository, serve, tmp_path):
    repository.add("echo", ECHO, CONFIG)
    repository.add("count", COUNT, CONFIG + DECOUPLED)
    front, *ports = free_ports(3)
    address = f"127.0.0.1:{front}"

    def start(name, port, delay):
        return serve(f"--grpc-port={port}", f"--drain-delay-secs={delay}", env={"NAME": name})

    old = {port: start(f"old {port}", port, 3) for port in ports}
    with traefik(tmp_path, front, ports), triton.InferenceServerClient(address) as probe:
        eventually(lambda: is_ready(probe), "Traefik")
        with contextlib.closing(Load(address)) as load:
            for port, server in old.items():
                load.wait_until_served_by(f"old {port}")
                with long_stream(address, f"old {port}") as stream:
                    server.process.terminate()
                    eventually(lambda s=server: is_closed(s), "the port to close")
                    repository.touch("count", f"stop old {port}")
                    numbers = [answer["Y"][0] for answer in stream.collect()]
                np.testing.assert_array_equal(numbers, np.arange(len(numbers)) + 1)
                assert server.wait() == 0
                start(f"new {port}", port, 0)
                load.wait_until_served_by(f"new {port}")


def is_closed(server):
    with triton.InferenceServerClient(server.address) as client:
        try:
            return not client.is_server_live()
        except InferenceServerException:
            return True
