"""`AdminClient` against a real server, over gRPC and HTTP."""

import re
import socket
from pathlib import Path

import pytest
import trustme

from inferlane_client import (
    AccessDenied,
    AdminClient,
    Cancelled,
    DeadlineExceeded,
    InvalidRequest,
    ModelStatus,
    NotFound,
    RemoteError,
    TensorMetadata,
    Tls,
    Unavailable,
)
from tests.clients import mock_server
from tests.support.certificates import Authority
from tests.support.clients import infer_later
from tests.support.examples import EXAMPLES
from tests.support.gates import GATE, GATE_CONFIG, ONE, Held
from tests.support.models import ADD_ONE, X_TO_Y, parameter
from tests.support.server import Server, eventually

EXPLICIT = "--model-control-mode=explicit"
FLAGS = (EXPLICIT, "--load-model=two versions", "--load-model=gate")
SCHEMES = ("grpc", "http")
SLOW = ADD_ONE + "\n    def initialize(self, args):\n        wait_for_file('go')\n"


def build(repository):
    config = X_TO_Y + "max_batch_size: 4 version_policy { all {} }" + parameter("colour", "red")
    repository.add("two versions", config=config, version=9)
    repository.add("two versions", config=None, version=10)
    repository.add("gate", GATE, GATE_CONFIG)
    repository.add("never loaded")
    repository.add("broken", "1 / 0")
    for scheme in SCHEMES:
        repository.add(f"spare {scheme}")
        repository.add(f"slow {scheme}", SLOW)


def urls(server, secure=""):
    return f"grpc{secure}://{server.address}", f"http{secure}://{server.http_address}"


@pytest.fixture
def admin(url):
    with AdminClient(url) as admin:
        yield admin


def test_a_model_is_ready_only_in_the_versions_that_are_served(admin):
    assert admin.is_live() is True
    for model in (["two versions"], ["two versions", 9], ["two versions", "10"]):
        assert admin.is_model_ready(*model) is True
    for model in (["two versions", 1], ["never loaded"], ["absent"]):
        assert admin.is_model_ready(*model) is False


def test_the_index_has_every_model(admin):
    index = admin.index()
    assert ModelStatus(name="never loaded", version="", state="", reason="") in index
    for version in ("9", "10"):
        assert ModelStatus(name="two versions", version=version, state="READY", reason="") in index


def test_metadata_and_config(admin, server):
    assert admin.metadata("two versions", 9).inputs == (TensorMetadata("X", "FP32", (-1, -1)),)
    config = admin.config("two versions")
    assert (config.max_batch_size, config.parameters["colour"].string_value) == (4, "red")
    expected = server.client().get_model_config("two versions").config.SerializeToString()
    assert config == type(config).FromString(expected)


def test_statistics_are_of_one_version(admin, connect, scheme):
    before = admin.statistics("two versions", 9)
    model = connect("two versions/9")
    model([[1.0], [2.0], [3.0]])
    after = admin.statistics("two versions", 9)
    assert (after.success_count, after.failure_count) == (before.success_count + 1, 0)
    assert after.batch_counts == {3: after.success_count}
    assert after.success_ns > after.queue_ns > 0
    newest = admin.statistics("two versions")
    assert (newest.name, newest.version, newest.success_count) == ("two versions", "10", 0)
    assert newest.waiting == (0 if scheme == "grpc" else None)


@pytest.mark.parametrize("scheme", ["grpc"])
def test_statistics_count_the_requests_that_wait(admin, server):
    held = Held(server, server.repository, "gate")
    waiting = [infer_later(server.client(), "gate", ONE) for _ in range(2)]
    eventually(lambda: admin.statistics("gate").waiting == 2)
    held.release()
    for answer in waiting:
        answer.result()


def test_load_and_unload(admin, connect, scheme):
    name = f"spare {scheme}"
    admin.load(name)
    assert connect(name)([1.0]).tolist() == [2]
    admin.unload(name)
    assert not admin.is_model_ready(name)


def test_a_failed_load_raises_and_shows_in_the_index(admin):
    with pytest.raises(RemoteError, match="ZeroDivisionError"):
        admin.load("broken")
    [status] = [status for status in admin.index() if status.name == "broken"]
    assert status.state == "UNAVAILABLE"
    assert "ZeroDivisionError" in status.reason


def test_the_timeout_ends_a_call(url, server, scheme):
    with AdminClient(url, timeout=0.2) as admin, pytest.raises(DeadlineExceeded):
        admin.load(f"slow {scheme}")
    server.repository.touch(f"slow {scheme}", "go")


@pytest.mark.parametrize(
    ("method", "arguments", "error"),
    [
        ("metadata", ["absent"], NotFound),
        ("config", ["absent"], NotFound),
        ("config", ["two versions", 1], NotFound),
        ("statistics", ["absent"], InvalidRequest),
        ("statistics", [""], InvalidRequest),
        ("is_model_ready", ["gate", "newest"], InvalidRequest),
        ("unload", [None], InvalidRequest),
    ],
)
def test_both_transports_raise_the_same_error(admin, method, arguments, error):
    with pytest.raises(error):
        getattr(admin, method)(*arguments)


def test_a_closed_client_refuses_calls(admin):
    admin.close()
    with pytest.raises(Cancelled):
        admin.is_live()


def test_a_server_that_is_not_there(scheme):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"{scheme}://127.0.0.1:{unheard.getsockname()[1]}"
        with AdminClient(url) as admin, pytest.raises(Unavailable):
            admin.is_live()


def test_a_server_is_live_before_it_is_ready(repository, serve):
    repository.add("slow", SLOW)
    server = serve(wait=False)
    with AdminClient(urls(server)[0]) as grpc, AdminClient(urls(server)[1]) as http:
        assert [(each.is_live(), each.is_ready()) for each in (grpc, http)] == [(True, False)] * 2
        repository.touch("slow", "go")
        server.ready()
        assert (grpc.is_ready(), http.is_ready()) == (True, True)


def test_tls_and_tokens(repository, serve, tmp_path):
    repository.add("m")
    authority = Authority(tmp_path, "ours")
    pair, tls, flags = authority.issue("server"), Tls(ca_file=authority.file), [EXPLICIT]
    for port in SCHEMES:
        flags += [f"--{port}-use-ssl=true", f"--{port}-server-cert={pair.cert}"]
        flags += [f"--{port}-server-key={pair.key}"]
    server = serve(*flags, env={"INFERLANE_AUTH_TOKEN": "use", "INFERLANE_CONTROL_TOKEN": "own"})
    for url in urls(server, "s"):
        with AdminClient(url, tls=tls) as stranger:
            assert stranger.is_live()
            with pytest.raises(AccessDenied):
                stranger.index()
        with AdminClient(url, tls=tls, headers={"authorization": "Bearer use"}) as user:
            assert [model.name for model in user.index()] == ["m"]
            with pytest.raises(AccessDenied):
                user.load("m")
        with AdminClient(url, tls=tls, token="own") as owner:
            owner.load("m")
            assert owner.is_model_ready("m")


def test_behind_a_proxy(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    options = {"tls": Tls(ca_file=tmp_path / "ca.pem"), "token": mock_server.TOKEN}
    with (
        mock_server.serve_http(authority, authority.issue_cert("127.0.0.1"), mutual=False) as url,
        AdminClient(f"{url}/team/a/v2", **options) as admin,
    ):
        assert admin.metadata("kserve").platform == "kserve"
        with pytest.raises(RemoteError, match="/team/a/v2/models/page/config is not the v2"):
            admin.config("page")
        with pytest.raises(RemoteError, match="is not the v2 protocol's"):
            admin.index()


@pytest.mark.parametrize("path", ["/gate", "/v2/models/gate"])
def test_the_url_names_no_model(url, path):
    with pytest.raises(InvalidRequest, match="must have no path"):
        AdminClient(url + path)


def test_the_example_in_the_docs(capsys):
    page = (Path(__file__).parents[2] / "docs/clients.md").read_text()
    [code] = [c for c in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "AdminClient" in c]
    assert code.count("localhost:8001") == 1
    with Server(EXAMPLES / "quickstart", EXPLICIT) as server:
        exec(code.replace("localhost:8001", server.ready().address), {})
        assert "count_letters READY\n" in capsys.readouterr().out
