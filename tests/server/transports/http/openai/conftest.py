"""The server of `test_routes.py`. Its text models share one worker, which is slow to start."""

import pytest

from tests.server.transports.http.openai.serving import (
    ORIGIN,
    TOKEN,
    add_text_model,
    connect,
    write_flood,
)
from tests.support import text_models
from tests.support.models import Repository, parameter
from tests.support.server import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("models"))
    group = parameter("inferlane.worker_group", "text")
    small_queue = (
        "max_batch_size: 8 dynamic_batching { default_queue_policy { max_queue_size: 2 } }"
    )
    add_text_model(repository, "embedder", text_models.write_embedder, group)
    add_text_model(repository, "ranker", text_models.write_reranker, group + small_queue)
    add_text_model(repository, "chat", text_models.write_generator, group)
    add_text_model(
        repository, "flood", write_flood, group + parameter("inferlane.max_queue_bytes", 1000)
    )
    repository.add("add_one")
    flags = (f"--cors-origin={ORIGIN}", f"--http-max-input-size={4 << 20}", "--log-requests")
    with Server(repository.path, *flags, env={"INFERLANE_AUTH_TOKEN": TOKEN}) as server:
        yield server.ready()


@pytest.fixture
def sdk(server):
    with connect(server) as client:
        yield client
