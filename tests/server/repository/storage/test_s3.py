"""S3, against moto's server on loopback."""

import socket

import boto3
import pytest
from moto.server import ThreadedMotoServer

from inferlane.core.errors import StartupError
from inferlane.server.repository.storage.remote import Store
from tests.server.repository.storage.packing import answer, contents, tar
from tests.support.gates import unique
from tests.support.models import inp, out, step

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def address():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


class Bucket:
    def __init__(self, endpoint):
        self.name = unique("bucket")
        self.url = f"s3://{self.name}"
        self.client = boto3.client("s3", endpoint_url=endpoint)
        self.client.create_bucket(Bucket=self.name)

    def put(self, files, prefix="models/"):
        for name, data in files.items():
            self.client.put_object(Bucket=self.name, Key=prefix + name, Body=data)


@pytest.fixture
def bucket(address, cache, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
    return Bucket(f"http://{address}")


@pytest.fixture
def downloads(monkeypatch):
    """The names downloaded so far. `downloads.before[name]` runs once, ahead of that file."""

    class Downloads(list):
        pass

    names, download = Downloads(), Store.download
    names.before = {}

    def watched(self, file, target):
        names.before.pop(file.name, lambda: None)()
        download(self, file, target)
        names.append(file.name)

    monkeypatch.setattr(Store, "download", watched)
    return names


def test_a_repository_is_served(bucket, repository, start):
    repository.add("add")
    steps = step("add", {"X": "X"}, {"Y": "half"}), step("add", {"X": "half"}, {"Y": "Y"})
    repository.add_ensemble("twice", inp("X") + out("Y"), *steps)
    bucket.put(contents(repository.path))
    assert answer(start(f"--model-repository={bucket.url}/models/"), "twice") == 3


def test_odd_names_and_folder_markers(bucket, fetch):
    files = {"a/1/w[0]*?.bin": b"1", "a/1/ü b": b"2", "a/empty": b""}
    bucket.put({**files, "": b"", "a/": b"", "a/1": b"", "a/2/": b""})
    bucket.put({"other": b"3"}, "models-old/")
    folder = fetch(f"{bucket.url}/models")
    assert (folder.name, contents(folder)) == ("models", files)
    assert (folder / "a/2").is_dir()
    assert contents(fetch(bucket.url))["models-old/other"] == b"3"


def test_an_object_may_be_a_file_or_an_archive(bucket, fetch):
    bucket.put({"a.py": b"code", "a.py.bak": b"", "empty.py": b"", "a.tar": tar(("x", b"1"))})
    assert fetch(f"{bucket.url}/models/a.py").read_bytes() == b"code"
    assert fetch(f"{bucket.url}/models/empty.py").read_bytes() == b""
    assert contents(fetch(f"{bucket.url}/models/a.tar")) == {"x": b"1"}


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_the_url_may_name_the_endpoint_as_on_triton(bucket, address, fetch, monkeypatch, scheme):
    bucket.put({"a": b"1"})
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert contents(fetch(f"s3://{scheme}{address}/{bucket.name}/models")) == {"a": b"1"}


def test_only_changed_files_are_downloaded(bucket, fetch, downloads):
    bucket.put({"weights": b"heavy", "config": b"1", "gone": b"x"})
    assert fetch(f"{bucket.url}/models") == fetch(f"{bucket.url}/models")
    bucket.put({"config": b"2"})
    bucket.client.delete_object(Bucket=bucket.name, Key="models/gone")
    assert contents(fetch(f"{bucket.url}/models")) == {"weights": b"heavy", "config": b"2"}
    assert downloads == ["config", "gone", "weights", "config"]


def test_an_interrupted_download_goes_on_from_the_last_whole_file(bucket, fetch, downloads, cache):
    def interrupt():
        raise KeyboardInterrupt

    bucket.put(files := {"a": b"1", "b": b"2"})
    downloads.before["b"] = interrupt
    with pytest.raises(KeyboardInterrupt):
        fetch(f"{bucket.url}/models")
    assert not list(cache.glob("*/trees/*"))
    assert (contents(fetch(f"{bucket.url}/models")), downloads) == (files, ["a", "b"])


def test_an_upload_during_the_download_does_not_mix_versions(bucket, fetch, downloads):
    bucket.put(old := {"a": b"1", "b": b"1"})
    downloads.before["b"] = lambda: bucket.put({"a": b"2", "b": b"2"})
    with pytest.raises(StartupError, match="changed during the download"):
        fetch(f"{bucket.url}/models")
    bucket.put(old)
    assert contents(fetch(f"{bucket.url}/models")) == old


def test_a_key_cannot_leave_the_folder(bucket, fetch):
    bucket.put({"a": b"1", "../b": b"2"})
    with pytest.raises(StartupError, match="would be outside"):
        fetch(f"{bucket.url}/models")


def test_what_is_not_there_is_an_error(bucket, fetch):
    for url in (bucket.url, f"{bucket.url}/models", "s3://no-such-bucket/models"):
        with pytest.raises(StartupError, match=f"cannot fetch {url}: .*(nothing at|not exist)"):
            fetch(url)
