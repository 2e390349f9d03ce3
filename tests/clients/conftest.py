import contextlib

import pytest

from inferlane_client import RemoteModel


@pytest.fixture(params=["grpc", "http"])
def scheme(request):
    return request.param


@pytest.fixture
def url(server, scheme):
    return f"{scheme}://{server.address if scheme == 'grpc' else server.http_address}"


@pytest.fixture
def connect(url):
    with contextlib.ExitStack() as models:
        yield lambda name, **options: models.enter_context(RemoteModel(f"{url}/{name}", **options))
