import contextlib
import os

import pytest

from inferlane.server.repository.storage.fetch import fetch as fetch_source
from tests.support.server import Server


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Also keeps the cloud libraries from real stores, real keys and the metadata service."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "FSSPEC_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/inferlane/downloads/v1"


@pytest.fixture
def fetch():
    """As a server that starts and stops again."""

    def fetch(source):
        with contextlib.ExitStack() as holds:
            return fetch_source(str(source), None, holds)

    return fetch


@pytest.fixture
def start():
    with contextlib.ExitStack() as servers:
        yield lambda *flags, **options: servers.enter_context(Server(*flags, **options))
