"""TLS and mutual TLS on every port, and certificates that change under a running server."""

import shutil
import urllib.request

import pytest
import tritonclient.grpc as triton

from inferlane_client import RemoteModel, Tls, Unavailable
from tests.support.certificates import Authority, Pair
from tests.support.clients import floats, infer
from tests.support.gates import wait_for_line
from tests.support.server import PATIENCE, Server, eventually

KINDS = ("grpc", "http")


@pytest.fixture
def ours(tmp_path):
    return Authority(tmp_path, "ours")


@pytest.fixture
def theirs(tmp_path):
    return Authority(tmp_path, "theirs")


def tls_flags(pair, roots=None, kinds=KINDS):
    flags = ["use-ssl-mutual", f"root-cert={roots}"] if roots else ["use-ssl"]
    flags += [f"server-cert={pair.cert}", f"server-key={pair.key}"]
    return [f"--{kind}-{flag}" for kind in kinds for flag in flags]


def connect(server, kind, authority, pair=(None, None), **options):
    url = f"grpcs://{server.address}" if kind == "grpc" else f"https://{server.http_address}"
    tls = Tls(ca_file=authority.file, cert_file=pair[0], key_file=pair[1])
    return RemoteModel(f"{url}/m", tls=tls, timeout=PATIENCE, **options)


def works(connection):
    try:
        with connection() as model:
            assert model(floats(1)).tolist() == [2]
    except Unavailable:
        return False
    return True


def reached(server, *arguments, **options):
    """The ports on which a new connection gets an answer."""
    return tuple(k for k in KINDS if works(lambda k=k: connect(server, k, *arguments, **options)))


def all_have_logged(server, text):
    """Each port of each front end watches the files for itself."""
    return server.log.count(text) == len(KINDS) * (len(server.front_ends()) or 1)


def test_every_port_speaks_tls_alone(repository, serve, ours, theirs):
    repository.add("m")
    server = serve(*tls_flags(ours.issue("server")), env={"INFERLANE_AUTH_TOKEN": "secret"})
    assert reached(server, ours, token="secret") == KINDS
    assert reached(server, theirs, token="secret") == ()
    for url in (f"grpc://{server.address}/m", f"http://{server.http_address}/m"):
        assert not works(lambda url=url: RemoteModel(url, token="secret"))

    bearer = {"authorization": "Bearer secret"}
    with triton.InferenceServerClient(
        server.address, ssl=True, root_certificates=ours.file
    ) as stock:
        assert infer(stock, "m", {"X": floats(2)}, headers=bearer)["Y"] == [3]
    scrape = urllib.request.Request(f"https://{server.metrics_address}/metrics", headers=bearer)
    with urllib.request.urlopen(scrape, context=ours.context()) as metrics:
        assert b'nv_inference_count{model="m",version="1"} 3' in metrics.read()
    wait_for_line(server, f"https://{server.http_address}/v2/health/ready")
    assert server.stop() == 0
    assert "Traceback" not in server.log


def test_mutual_tls_follows_its_file_of_authorities(repository, serve, ours, theirs, tmp_path):
    repository.add("m")
    roots = shutil.copy(ours.file, tmp_path / "roots.pem")
    server = serve(*tls_flags(ours.issue("server"), roots))
    friend, stranger = ours.issue("client"), theirs.issue("client")
    assert reached(server, ours, friend) == KINDS
    assert reached(server, ours, stranger) == reached(server, ours) == ()

    shutil.copy(theirs.file, roots)
    eventually(
        lambda: reached(server, ours, stranger) == KINDS and all_have_logged(server, "reloaded the")
    )
    assert reached(server, ours, friend) == ()


def test_a_new_pair_is_used_once_it_is_whole(repository, serve, ours, theirs):
    repository.add("m")
    live, new = ours.issue("server"), theirs.issue("server")
    server = serve(*tls_flags(live))

    def keeps_the_old(complaint):
        def has_complained():
            assert reached(server, ours) == KINDS
            return all_have_logged(server, complaint)

        eventually(has_complained)
        assert reached(server, ours) == KINDS

    with connect(server, "grpc", ours) as earlier:
        live.cert.write_bytes(new.cert.read_bytes()[:200])
        keeps_the_old("is not a whole PEM file of certificates")
        shutil.copy(new.cert, live.cert)
        keeps_the_old("is not the key of")
        live.key.unlink()
        keeps_the_old("No such file")
        live.key.symlink_to(new.key)
        eventually(
            lambda: reached(server, theirs) == KINDS and all_have_logged(server, "reloaded the")
        )
        assert earlier(floats(1)).tolist() == [2]
    assert reached(server, ours) == ()


def test_a_port_that_is_left_plain_is_pointed_out(serve, ours):
    server = serve(*tls_flags(ours.issue("server"), kinds=["grpc"]))
    assert "the HTTP port serves the same models without TLS" in server.log


def test_files_that_cannot_work_stop_the_start(repository, ours, tmp_path):
    good = ours.issue("server")
    for flags, message in (
        (tls_flags(Pair(good.cert, ours.issue("other").key)), "is not the key of"),
        (tls_flags(Pair(good.key, good.cert)), "server.key is not a whole PEM file"),
        (tls_flags(ours.issue("locked", b"word")), "locked.key is encrypted"),
        (tls_flags(good, tmp_path / "absent.pem"), "absent.pem: No such file"),
        ([*tls_flags(good), "--http-use-ssl-mutual"], "needs --http-root-cert"),
    ):
        with Server(repository.path, *flags) as server:
            assert server.wait() != 0
        assert message in server.log
        assert "Traceback" not in server.log
