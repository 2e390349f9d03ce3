"""Bearer tokens: who may call what, and where a token never goes."""

import json

import grpc
import pytest

from inferlane_client import AccessDenied, RemoteModel
from inferlane_protocol import inference_pb2
from tests.support.clients import Stream, floats, infer
from tests.support.gates import failure
from tests.support.models import Repository, inp, out
from tests.support.server import PATIENCE, Server, eventually
from tests.support.web import Web
from tests.worker.runtimes.hosted.scripts import add_script

USER, ADMIN = "user-s3cret", "admin-s3cret"
ONE = {"X": floats(1)}

TELLER = """
class TritonPythonModel:
    def execute(self, requests):
        seen = [json.dumps([json.loads(r.parameters()), dict(os.environ)]) for r in requests]
        return [reply(SEEN=np.array([text], object)) for text in seen]
"""
BROKEN = """
class TritonPythonModel:
    def initialize(self, args):
        open(HERE / "weights.bin")

    def execute(self, requests): ...
"""
SCRIPT = """
import kserve

class Teller(kserve.Model):
    def predict(self, payload, headers=None):
        return {"predictions": [dict(headers)]}

if __name__ == "__main__":
    model = Teller("hosted")
    model.ready = True
    kserve.ModelServer().start([model])
"""
LIT_SCRIPT = """
import litserve

class Api(litserve.LitAPI):
    def predict(self, request):
        return request
"""
FORWARD_ALL = ("--grpc-header-forward-pattern=.*", "--http-header-forward-pattern=.*")


def add_teller(repository):
    repository.add("teller", TELLER, inp("X") + out("SEEN", "BYTES"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("models"))
    repository.add("m")
    repository.add("broken", BROKEN)
    add_teller(repository)
    add_script(repository, "hosted", SCRIPT)
    add_script(repository, "lit", LIT_SCRIPT)
    flags = ("--model-control-mode=explicit", "--load-model=*", "--exit-on-error=0", *FORWARD_ALL)
    env = {"INFERLANE_AUTH_TOKEN": USER, "INFERLANE_CONTROL_TOKEN": ADMIN + "\n"}
    with Server(repository.path, *flags, "--log-verbose=1", env=env) as server:
        server.repository = repository
        yield server.ready()
    assert "s3cret" not in server.log


def bearer(token):
    return {"authorization": f"Bearer {token}"} if token else {}


def grpc_verdict(server, method, token):
    with grpc.insecure_channel(server.address) as channel:
        metadata = list(bearer(token).items())
        call = channel.stream_stream(method)(iter([b""]), PATIENCE, metadata)
        try:
            next(call, None)
        except grpc.RpcError as error:
            return {"UNAUTHENTICATED": 401, "PERMISSION_DENIED": 403}.get(error.code().name)
    return None


def http_verdict(server, route, token):
    status = Web(server.http_address).call(*route.split(), headers=bearer(token)).status
    return status if status in (401, 403) else None


def verdicts(judge, server, target):
    return [judge(server, target, token) for token in (None, USER + "x", USER, ADMIN)]


OPEN, USE, CONTROL = [None] * 4, [401, 401, None, None], [401, 401, 403, None]


def test_every_grpc_method(server):
    service = inference_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    expected = {
        "/grpc.health.v1.Health/Check": OPEN,
        "/grpc.health.v1.Health/Watch": OPEN,
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo": USE,
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": USE,
    }
    for name in service.methods_by_name:
        controls = any(word in name for word in ("RepositoryModel", "SharedMemory", "Setting"))
        rule = OPEN if name.endswith(("Live", "Ready")) else CONTROL if controls else USE
        expected[f"/{service.full_name}/{name}"] = rule
    assert {method: verdicts(grpc_verdict, server, method) for method in expected} == expected


def test_every_http_route(server):
    probes = ("/v2/health/live", "/v2/health/ready", "/v2/models/m/ready", "/health")
    reads = ("", "/models/m", "/models/m/config", "/models/m/stats", "/models/stats", "/nothing")
    calls = ("models/m/infer", "models/m/generate", "models/m/generate_stream", "repository/index")
    hosted = ("POST /predict", "POST /models/lit/predict", "POST /v1/models/hosted:predict")
    controls = ["GET /v2/logging", "POST /v2/logging", "POST /v2/trace/setting"]
    controls += [f"POST /v2/repository/models/none/{verb}" for verb in ("load", "unload")]
    for memory in ("/v2/systemsharedmemory", "/v2/cudasharedmemory"):
        controls += [f"GET {memory}/status", f"POST {memory}/region/r/register"]
        controls += [f"POST {memory}/unregister/"]
    expected = {
        **{f"GET {path}": OPEN for path in probes},
        **{f"GET /v2{path}": USE for path in reads},
        **{f"POST /v2/{path}": USE for path in calls},
        **dict.fromkeys((*hosted, "GET /v1/models"), USE),
        "GET /v1/models/hosted": OPEN,
        **dict.fromkeys(controls, CONTROL),
    }
    assert {route: verdicts(http_verdict, server, route) for route in expected} == expected


def test_a_caller_without_a_token_cannot_make_the_server_inflate_much(server):
    with grpc.insecure_channel(server.address, compression=grpc.Compression.Gzip) as channel:
        for method, code in (
            ("ModelReady", "RESOURCE_EXHAUSTED"),
            ("ModelInfer", "UNAUTHENTICATED"),
        ):
            call = channel.unary_unary(f"/inference.GRPCInferenceService/{method}")
            assert call.future(bytes(2 << 20)).code().name == code


def test_metrics_need_a_token(server):
    web = Web(server.metrics_address)
    assert web.get("/metrics").status == 401
    assert b"nv_inference_count" in web.call("GET", "/metrics", headers=bearer(USER)).body


@pytest.mark.parametrize("value", ["", "Bearer", USER, f"Basic {USER}", "Bearer \xff", "Bearer u"])
def test_what_is_nearly_a_token_is_refused(server, value):
    reply = Web(server.http_address).call("GET", "/v2", headers={"Authorization": value})
    assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert "authorization: Bearer TOKEN" in reply.refusal()[1]


def test_clients(server, client):
    for url in (f"grpc://{server.address}/m", f"http://{server.http_address}/m"):
        with RemoteModel(url, token=USER) as model:
            assert model(floats(1)).tolist() == [2]
        with pytest.raises(AccessDenied, match="not valid"), RemoteModel(url, token="x") as model:
            model(floats(1))
    large = {"X": floats(1).repeat(2 << 20)}
    assert failure(infer, client, "m", large)[0] == "UNAUTHENTICATED"
    with Stream(client, headers={"authorization": f"bearer  {USER}"}) as stream:
        stream.send("m", ONE)
        assert stream.collect()[0]["Y"] == [2]


def seen_by_teller(server, token):
    for url in (f"grpc://{server.address}", f"http://{server.http_address}"):
        with RemoteModel(f"{url}/teller", token=token, headers={"x-tag": "t"}) as model:
            text = str(model(floats(1))[0])
        assert "x-tag" in text
        yield text


@pytest.mark.parametrize("token", [USER, ADMIN])
def test_no_model_sees_a_token(server, token):
    assert not any("s3cret" in text for text in seen_by_teller(server, token))
    headers = bearer(token) | {"x-tag": "t"}
    reply = Web(server.http_address).post("/v1/models/hosted:predict", {"instances": []}, headers)
    assert reply.json()["predictions"][0]["x-tag"] == "t"
    assert b"s3cret" not in reply.body


def test_the_index_has_tracebacks_only_for_those_in_control(server, client):
    def reasons(token):
        by_grpc = client.get_model_repository_index(headers=bearer(token), as_json=True)["models"]
        by_http = Web(server.http_address).post("/v2/repository/index", b"", bearer(token)).json()
        return {m["reason"] for m in (*by_grpc, *by_http) if m["name"] == "broken"}

    [whole] = reasons(ADMIN)
    assert "Traceback" in whole
    assert str(server.repository.path) in whole
    assert reasons(USER) == {
        "FileNotFoundError: [Errno 2] No such file or directory: '.../weights.bin'"
    }


def test_a_control_token_alone_leaves_use_open(repository, serve):
    add_teller(repository)
    server = serve(*FORWARD_ALL, env={"INFERLANE_CONTROL_TOKEN": ADMIN})
    assert verdicts(http_verdict, server, "GET /v2") == OPEN
    assert verdicts(http_verdict, server, "GET /v2/logging") == [401, 401, 401, None]
    assert all("Bearer for-the-model" in text for text in seen_by_teller(server, "for-the-model"))
    assert not any("s3cret" in text for text in seen_by_teller(server, ADMIN))


def test_a_file_of_tokens_is_followed(serve, tmp_path):
    file = tmp_path / "tokens"
    file.write_text("\ufeffold\r\n\r\nboth\r\n")
    server = serve(f"--auth-token-file={file}")

    def allowed():
        tokens = ("old", "both", "new", None)
        return [token for token in tokens if not http_verdict(server, "GET /v2/logging", token)]

    assert allowed() == ["old", "both"]
    file.write_text("")
    eventually(lambda: allowed() == ["old", "both"] and "holds no token" in server.log)
    assert allowed() == ["old", "both"]
    file.write_text("both\nnew")
    eventually(lambda: allowed() == ["both", "new"])


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"INFERLANE_AUTH_TOKEN": ""}, "INFERLANE_AUTH_TOKEN holds no token"),
        ({"INFERLANE_AUTH_TOKEN_FILE": ""}, "INFERLANE_AUTH_TOKEN_FILE is empty"),
        ({"INFERLANE_CONTROL_TOKEN": "Bearer s3cret"}, "without spaces"),
        ({"INFERLANE_CONTROL_TOKEN_FILE": "absent"}, "cannot read absent"),
    ],
    ids=json.dumps,
)
def test_a_token_that_went_missing_does_not_open_the_server(repository, env, message):
    with Server(repository.path, env=env) as server:
        assert server.wait() != 0
    assert message in server.log
    assert "s3cret" not in server.log
