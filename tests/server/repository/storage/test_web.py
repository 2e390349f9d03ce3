"""Downloads over HTTP and HTTPS, and with them the cache."""

import contextlib
import errno
import hashlib
import http.server
import itertools
import os
import socket
import ssl
import threading

import pytest
import trustme

from inferlane.core.errors import StartupError
from tests.server.repository.storage.packing import answer, contents, tar
from tests.support.daemons import free_ports
from tests.support.models import ADD_ONE
from tests.support.server import PATIENCE


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        site = self.server
        data = site.files.get(self.path)
        self.send_response(404 if data is None else 200)
        self.send_header("Content-Length", str(len(data or b"")))
        self.send_header("Content-Type", site.media_type)
        if data is not None and site.has_etags:
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.end_headers()
        return data

    def do_GET(self):
        site = self.server
        if data := self.do_HEAD():
            site.downloads += 1
            with contextlib.suppress(ConnectionError):
                self.wfile.write(data[: len(data) // 2])
                site.flowing.wait(PATIENCE)
                if not site.drops:
                    self.wfile.write(data[len(data) // 2 :])

    def log_message(self, *arguments):
        pass


class Site(http.server.ThreadingHTTPServer):
    downloads, drops, has_etags, media_type = 0, False, True, "application/octet-stream"

    def __init__(self, context=None, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        if context:
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if context else 'http'}://127.0.0.1:{self.server_port}"
        self.files = {}
        self.flowing = threading.Event()
        self.flowing.set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self.flowing.set()
        self.shutdown()
        self.server_close()

    def publish(self, data, path="/models.tar"):
        self.files[path] = data
        return self.url + path


@pytest.fixture
def site():
    with Site() as site:
        yield site


@pytest.fixture
def models(repository):
    repository.add("add", files={"weights": "0" * 200_000})
    return tar(*contents(repository.path).items())


def test_https_is_verified_and_a_signature_is_sent_but_never_shown(tmp_path, start, models):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Site(context) as site:
        url = site.publish(models, "/models.tar?key=a%2Fb&signature=hidden")
        trusting = start("--log-verbose=1", url, env={"SSL_CERT_FILE": str(tmp_path / "ca.pem")})
        assert answer(trusting, "add") == 2
        doubting = start("--log-verbose=1", url)
        assert doubting.wait() == 1
    assert "certificate verify failed" in doubting.log
    assert "hidden" not in trusting.log + doubting.log


def test_a_refusal_is_an_error_even_with_a_copy_in_the_cache(site, fetch):
    url = site.publish(b"code", "/a.py?signature=hidden").replace("//", "//me:hidden@")
    fetch(url)
    site.files.clear()
    with pytest.raises(StartupError, match=f"cannot fetch {site.url}/a.py: .*404") as caught:
        fetch(url)
    assert "hidden" not in str(caught.value)


def test_a_file_keeps_its_name_and_an_archive_may_lack_one(site, fetch):
    site.publish(b"code", "/my%20server.py")
    file = fetch(f"{site.url}/my server.py")
    assert (file.name, file.read_bytes()) == ("my server.py", b"code")
    site.media_type = "application/x-tar"
    assert contents(fetch(site.publish(tar(("a", b"1")), "/latest"))) == {"a": b"1"}


def test_only_a_change_is_downloaded_again_and_the_old_copy_goes(site, fetch, cache):
    url = site.publish(tar(("a", b"1")))
    first = fetch(url)
    assert (fetch(url), site.downloads) == (first, 1)
    assert first.is_relative_to(cache)
    site.publish(tar(("a", b"2")))
    assert (contents(fetch(url)), site.downloads) == ({"a": b"2"}, 2)
    assert not first.exists()
    assert not list(cache.glob("*/files/*"))


def test_what_cannot_be_told_to_be_unchanged_is_downloaded_again(site, fetch):
    site.has_etags = False
    for data in (b"1", b"2"):
        assert fetch(site.publish(data, "/a.py")).read_bytes() == data


def test_the_last_download_is_served_while_the_store_is_down(fetch, caplog):
    [port] = free_ports(1)  # which no other test gets once the site is down
    with Site(port=port) as site:
        first = fetch(url := site.publish(b"1", "/a.py"))
    assert fetch(url) == first
    assert "cannot be reached, so its last download is served" in caplog.text
    with pytest.raises(StartupError, match="Cannot connect"):
        fetch(f"{site.url}/b.py")


@pytest.mark.parametrize(
    "numbers", [[errno.EHOSTUNREACH], [errno.ENETUNREACH], [errno.ENETUNREACH, errno.ECONNREFUSED]]
)
def test_the_last_download_is_served_without_a_route(site, fetch, caplog, monkeypatch, numbers):
    """The host has an address for each error, and no connection is really tried."""
    addresses = [
        (socket.AF_INET, socket.SOCK_STREAM, 0, "", (f"127.0.0.{n + 1}", site.server_port))
        for n in range(len(numbers))
    ]
    monkeypatch.setenv("no_proxy", "localhost")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: addresses[:1])
    first = fetch(url := site.publish(b"1", "/a.py").replace("127.0.0.1", "localhost"))
    failures = itertools.cycle(numbers)

    def connect(*_):
        raise OSError(number := next(failures), os.strerror(number))

    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: addresses)
    assert fetch(url) == first
    assert "cannot be reached, so its last download is served" in caplog.text


def test_a_dropped_connection_leaves_the_older_copy_alone(site, fetch, cache):
    old = fetch(site.publish(b"old", "/a.py"))
    site.drops = True
    with pytest.raises(StartupError, match="not completed"):
        fetch(url := site.publish(b"newer", "/a.py"))
    assert [path.read_bytes() for path in cache.glob("*/trees/*/top")] == [b"old"]
    assert old.exists()
    site.drops = False
    assert fetch(url).read_bytes() == b"newer"


def test_a_download_shows_progress_and_stops_on_a_signal(site, start, models, cache):
    site.flowing.clear()
    server = start(site.publish(models))
    server.wait_for_log(r"downloading \S+: [1-9][\d.]* kB of 2[\d.]+ kB")
    assert server.stop() == 0
    assert "Traceback" not in server.log
    assert [path.name for path in cache.rglob("*") if path.is_file()] == ["lock"]


def test_a_second_server_waits_for_a_download_and_takes_over_a_killed_one(site, start, models):
    site.flowing.clear()
    first = start(url := site.publish(models))
    first.wait_for_log("downloading")
    second = start(url)
    second.wait_for_log("waiting for another process")
    first.process.kill()
    first.wait()
    site.flowing.set()
    assert answer(second, "add") == 2


def test_a_running_server_keeps_its_copy(site, start, repository, models, fetch, cache):
    server = start(url := site.publish(models), "--model-control-mode=poll")
    assert answer(server, "add") == 2
    assert "polling sees no change" in server.log
    site.publish(tar(("add/1/model.py", ADD_ONE.encode())))
    fetch(url)
    assert len(list(cache.glob("*/trees/*"))) == 2
    server.stop()
    fetch(url)
    assert len(list(cache.glob("*/trees/*"))) == 1
