import grpc
import pytest

from tests.differential import models
from tests.differential.peer import Peer
from tests.differential.triton import run_triton
from tests.support.models import Repository
from tests.support.programs import require
from tests.support.server import Server


@pytest.fixture(scope="package")
def peers(tmp_path_factory):
    """inferlane and Triton, on one repository."""
    require("tritonserver")
    folder = tmp_path_factory.mktemp("differential")
    repository = Repository(folder / "models")
    models.build(repository)
    flag = "--exit-on-error=false"
    with (
        Server(repository.path, flag) as server,
        run_triton(repository.path, folder / "triton.log", flag) as (address, http_address),
        grpc.insecure_channel(server.ready().address) as ours,
        grpc.insecure_channel(address) as theirs,
    ):
        yield Peer(ours, server.http_address), Peer(theirs, http_address)
