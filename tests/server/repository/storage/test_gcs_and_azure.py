"""GCS and Azure, through a filesystem that lists and reads as gcsfs and adlfs do."""

from pathlib import Path

import fsspec
import pytest

from inferlane.core.errors import StartupError


@pytest.fixture
def store(monkeypatch):
    class Store:
        def __init__(self, **options):
            Store.options = options

        def invalidate_cache(self):
            pass

        def info(self, path, refresh=False):
            return {"name": path, "type": "file" if path in self.blobs else "directory"}

        def find(self, path, **options):
            return {
                name.rstrip("/"): {"type": "file", "size": len(data), "etag": "1", **self.listed}
                for name, data in self.blobs.items()
            }

        def get_file(self, path, target, **options):
            Path(target).write_bytes(self.blobs[path])

    Store.blobs, Store.listed = {"box/m/config": b"decoded"}, {}
    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda protocol: Store)
    return Store


@pytest.mark.parametrize(
    ("url", "encoded"),
    [
        ("gs://box/m", {"contentEncoding": "gzip"}),
        ("az://box/m", {"content_settings": {"content_encoding": "gzip"}}),
    ],
)
def test_only_an_encoded_object_may_differ_from_its_listed_size(store, fetch, url, encoded):
    store.listed = {"size": 3}
    with pytest.raises(StartupError, match="should have 3 bytes, got 7"):
        fetch(url)
    store.listed |= encoded
    assert (fetch(url) / "config").read_bytes() == b"decoded"


def test_an_azure_marker_is_a_folder_and_an_empty_file_is_a_file(store, fetch):
    store.blobs |= {"box/m/1/": b"", "box/m/__init__.py": b""}
    folder = fetch("as://acme/box/m")
    assert (folder / "1").is_dir()
    assert (folder / "__init__.py").is_file()


@pytest.mark.parametrize(
    ("variables", "key"),
    [
        ({}, "dummy"),
        ({"ACCOUNT": "acme", "ANON": "false"}, "dummy"),
        ({"ACCOUNT": "other"}, None),
        ({"ACCOUNT_KEY": "own"}, None),
        ({"SAS_TOKEN": "own"}, None),
    ],
)
def test_tritons_azure_key_is_used_and_is_no_part_of_the_cache(
    store, fetch, monkeypatch, variables, key
):
    before = fetch("as://acme/box/m")
    for name, value in {"KEY": "dummy", **variables}.items():
        monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)
    assert fetch("as://acme/box/m") == before
    assert store.options.get("account_key") == key
