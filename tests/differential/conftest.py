import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.differential import models
from tests.differential.peer import Peer, keeping
from tests.differential.triton import run_triton
from tests.support.models import Repository
from tests.support.programs import require
from tests.support.server import Server

_OURS = "--allow-client-shm"  # which this release of Triton does not know


@contextlib.contextmanager
def _both(repository, *flags):
    require("tritonserver")
    log = repository.path.parent / "triton.log"
    with (
        Server(repository.path, *flags) as server,
        run_triton(repository.path, log, *(f for f in flags if f != _OURS)) as (address, *others),
        grpc.insecure_channel(server.ready().address) as ours,
        grpc.insecure_channel(address) as theirs,
    ):
        yield Peer(ours, server.http_address, server.metrics_address), Peer(theirs, *others)


@pytest.fixture(scope="package")
def peers(tmp_path_factory):
    """inferlane and Triton, on one repository."""
    repository = Repository(tmp_path_factory.mktemp("differential") / "models")
    models.build(repository)
    patterns = [f"--{kind}-header-forward-pattern=^x-" for kind in ("grpc", "http")]
    with _both(repository, "--exit-on-error=false", _OURS, *patterns) as pair:
        yield pair


@pytest.fixture(scope="package")
def shelf(tmp_path_factory):
    """The repository of `explicit`, to which a test adds its own models."""
    return Repository(tmp_path_factory.mktemp("explicit") / "models")


@pytest.fixture(scope="package")
def explicit(shelf):
    """The two servers in explicit mode."""
    # Auto-completion would cost Triton a second process for each load.
    flags = ("--disable-auto-complete-config", "--cache-config=local,size=1048576")
    with _both(shelf, "--model-control-mode=explicit", *flags) as pair:
        yield pair


@pytest.fixture
def load(explicit):
    """Loads a model on both, until the test ends."""
    names = []

    def load(name):
        names.append(name)
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(lambda peer: peer.load(name, "grpc"), explicit)) == [None, None]

    yield load
    for name in names:
        for peer in explicit:
            peer.unload(name, "grpc", unload_dependents=True)


@pytest.fixture(params=["grpc", "http"])
def via(request):
    return request.param


@pytest.fixture
def agree(peers):
    """Asks both. Error texts must be equal, or both have the phrase. Gives the answer."""

    def agree(ask, phrase=None):
        ours, theirs = (keeping(phrase, ask(peer)) for peer in peers)
        assert ours == theirs
        return ours

    return agree
