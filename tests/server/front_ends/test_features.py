"""What a front end must be told or must read for itself works on each of them."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import text_models
from tests.support.certificates import Authority
from tests.support.clients import infer
from tests.support.control import EXPLICIT
from tests.support.front_ends import clients_by_front_end, connections_by_front_end, suspended
from tests.support.gates import ONE, failure
from tests.support.metrics import metric
from tests.support.server import PATIENCE, eventually
from tests.support.web import Web, read
from tests.worker.devices import client_memory
from tests.worker.devices.rig import Rig, rows
from tests.worker.runtimes.hosted.scripts import add_script, script

pytestmark = pytest.mark.slow

SQUARES = """
class Api(ls.LitAPI):
    def predict(self, request):
        return {"output": request["input"] ** 2}
"""


def post(connection, path, body, **headers):
    connection.request("POST", path, json.dumps(body), headers)
    return read(connection.getresponse())


def test_each_speaks_tls_and_follows_the_file_of_tokens(serve, repository, tmp_path):
    repository.add("add")
    authority = Authority(tmp_path, "ours")
    pair = authority.issue("server")
    (tokens := tmp_path / "tokens").write_text("old")
    flags = ("use-ssl", f"server-cert={pair.cert}", f"server-key={pair.key}")
    tls = [f"--{kind}-{flag}" for kind in ("grpc", "http") for flag in flags]
    server = serve("--front-ends=2", f"--auth-token-file={tokens}", *tls)
    https = {"kind": http.client.HTTPSConnection, "context": authority.context()}

    def statuses(token):
        path, bearer = "/v2/models/add/generate", f"Bearer {token}"
        return [post(c, path, {"X": [1]}, authorization=bearer).status for c in web.values()]

    with (
        clients_by_front_end(server, ssl=True, root_certificates=authority.file) as clients,
        connections_by_front_end(server, **https) as web,
    ):
        assert (statuses("old"), statuses("new")) == ([200, 200], [401, 401])
        tokens.write_text("new")
        eventually(lambda: statuses("new") == [200, 200])
        for client in clients.values():
            old, new = ({"authorization": f"Bearer {token}"} for token in ("old", "new"))
            assert failure(infer, client, "add", ONE, headers=old)[0] == "UNAUTHENTICATED"
            assert infer(client, "add", ONE, headers=new)["Y"] == 2


def test_a_hosted_scripts_route_comes_and_goes_on_each(serve, repository):
    add_script(repository, "squares", script(SQUARES))
    server = serve("--front-ends=2", EXPLICIT)
    with connections_by_front_end(server) as web:

        def replies():
            return [post(connection, "/predict", {"input": 3}) for connection in web.values()]

        assert [reply.status for reply in replies()] == [404, 404]
        server.client().load_model("squares")
        assert [reply.json() for reply in replies()] == [{"output": 9}] * 2
        server.client().unload_model("squares")
        assert [reply.status for reply in replies()] == [404, 404]


def test_each_answers_openais_routes_alike(serve, repository):
    text_models.write_generator(repository.path / "chat" / "1")
    (repository.path / "chat" / "config.pbtxt").write_text('backend: "transformers"')
    server = serve("--front-ends=2")
    path = "/v1/completions"
    body = {"model": "chat", "prompt": "a", "temperature": 0, "max_tokens": 8, "ignore_eos": True}
    with connections_by_front_end(server) as web:
        first, second = web.values()
        whole = post(first, path, body).json()
        streamed = post(second, path, body | {"stream": True}).body.decode().split("data: ")[1:]
    assert (whole["usage"]["completion_tokens"], streamed.pop().strip()) == (8, "[DONE]")
    pieces = [json.loads(event)["choices"][0]["text"] for event in streamed]
    assert "".join(pieces) == whole["choices"][0]["text"]


def test_a_long_list_of_texts_outlasts_a_reload(serve, repository):
    text_models.write_embedder(repository.path / "embedder" / "1")
    (repository.path / "embedder" / "config.pbtxt").write_text('backend: "transformers"')
    server = serve("--front-ends=2", EXPLICIT, "--load-model=*")
    [worker], body = server.workers(), {"model": "embedder", "input": ["a b"] * 300}
    with ThreadPoolExecutor() as threads, suspended(worker):
        reply = threads.submit(Web(server.http_address).post, "/v1/embeddings", body)
        eventually(lambda: metric(server, "inferlane_queued_bytes", model="embedder"))
        repository.touch("embedder", "changed")
        server.client().load_model("embedder")
        worker.resume()
        assert reply.result(PATIENCE).status == 200
    assert len(reply.result().json()["data"]) == 300


def test_a_cuda_region_that_one_registers_serves_on_another(tmp_path):
    rig, x = Rig("simulated", tmp_path / "models"), rows(0)
    rig.add_module("ten", 10)
    with (
        rig.serve("--front-ends=2", "--cuda-ipc", "--allow-client-shm") as server,
        clients_by_front_end(server.ready()) as clients,
    ):
        first, second = clients.values()
        with client_memory.region(first, "simulated", 32) as memory:
            assert list(second.get_cuda_shared_memory_status().regions) == [memory.name]
            second.infer("ten", **client_memory.in_and_out(memory, x))
            assert client_memory.output(memory, x).tolist() == (x + 10).tolist()
        assert not second.get_cuda_shared_memory_status().regions
