import contextlib
import os
import signal

import pytest
from hypothesis import settings

from scripts.proving.parts import may_have_gpu_tests
from tests.support.models import Repository
from tests.support.server import Server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell's background job ignores SIGINT, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# By default numpy's BLAS threads spin for a tenth of a second in each process that imports it.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for file in {item.path for item in items if item.get_closest_marker("gpu")}:
        if not may_have_gpu_tests(file):
            raise pytest.UsageError(f"scripts/prove-gpu would miss the GPU tests in {file}")


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path / "models")


@pytest.fixture
def serve(repository):
    """Starts servers on `repository` and stops them after the test."""
    with contextlib.ExitStack() as servers:

        def start(*flags, wait=True, **options):
            server = servers.enter_context(Server(repository.path, *flags, **options))
            return server.ready() if wait else server

        yield start


@pytest.fixture(scope="module")
def server(request, tmp_path_factory):
    """One server for a whole module, on the models that its `build(repository)` writes."""
    repository = Repository(tmp_path_factory.mktemp("models"))
    request.module.build(repository)
    with Server(repository.path, *getattr(request.module, "FLAGS", ())) as server:
        server.repository = repository
        yield server.ready()


@pytest.fixture
def client(server):
    return server.client()
