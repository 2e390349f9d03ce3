"""The OpenAI routes beside hosted scripts, with no text model, and when things fail or stop."""

import signal

import openai
import pytest

from tests.server.transports.http.openai.serving import (
    FLOOD,
    FLOOD_CONTEXT,
    HELLO,
    OLD_ROUTE,
    add_text_model,
    connect,
    error_of,
    get,
    metric,
    post,
    refused,
    unread,
    write_flood,
)
from tests.support import text_models
from tests.support.front_ends import suspended
from tests.support.server import eventually
from tests.support.web import Web, read
from tests.worker.runtimes.hosted.scripts import add_script, script

pytestmark = [pytest.mark.slow, OLD_ROUTE]

CHAT = """
class Api(ls.LitAPI):
    def predict(self, request):
        yield "from the script"
"""


def test_a_server_with_no_text_model(repository, serve):
    repository.add("add_one")
    server = serve()
    assert get(server, "/v1/models").json() == {"models": []}
    assert isinstance(get(server, "/v1/models/none").json()["error"], str)
    error = error_of(post(server, "/v1/embeddings", {"model": "a", "input": "a"}), 404)
    assert (error["code"], "no text model" in error["message"]) == ("model_not_found", True)


def test_a_script_keeps_its_path_for_all_but_the_text_models(repository, serve):
    add_script(repository, "lit", script(CHAT, "ls.LitServer(Api(spec=ls.OpenAISpec()), 'cpu')"))
    add_text_model(repository, "chat", text_models.write_generator)
    server = serve("--model-control-mode=explicit", "--load-model=lit")

    def answers():
        bodies = (b"{", {"model": "lit"}, {"model": 1, "messages": HELLO})
        return [post(server, "/v1/chat/completions", body)[::2] for body in bodies]

    def says(model, **options):
        made = sdk.chat.completions.create(model=model, messages=HELLO, max_tokens=3, **options)
        return made.choices[0].message.content

    with connect(server) as sdk:
        before, earlier = answers(), set(server.fork_servers())
        with Web(server.http_address).connect() as loading:
            loading.request("POST", "/v2/repository/models/chat/load")
            [importer] = eventually(lambda: set(server.fork_servers()) - earlier)
            with suspended(importer):  # so that the load cannot end before the call
                assert refused(says, openai.InternalServerError, model="chat").status_code == 503
            assert loading.getresponse().status == 200
        assert answers() == before
        assert [says("lit"), says("gpt-4o"), says("m", user="x" * (2 << 20))] == [
            "from the script"
        ] * 3
        assert says("chat") != "from the script"
        assert metric(server, "nv_inference_request_success", "chat") == 1
        assert [model.id for model in sdk.models.list()] == ["chat", "lit"]
        body = {"model": "chat", "messages": HELLO}
        assert b"from the script" in post(server, "/models/lit/v1/chat/completions", body).body


def test_a_worker_that_dies_and_a_server_that_stops(repository, serve):
    add_text_model(repository, "flood", write_flood)
    server = serve("--exit-timeout-secs=2")

    def interrupt(act):
        """Gives the errors of a stream, and of a call that is not one."""
        with connect(server) as sdk, unread(server, slow) as whole:
            stream = sdk.completions.create(**slow, stream=True)
            eventually(lambda: metric(server, "inferlane_requests_running", "flood") == 2)
            act()
            with pytest.raises(openai.APIError) as caught:
                list(stream)
            return [caught.value.body, error_of(read(whole.getresponse()), 503)]

    def stop():
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: post(server, "/v1/completions", {}).status == 503)
        assert "shutting down" in error_of(post(server, "/v1/completions", {}), 503)["message"]

    slow = FLOOD | {"logit_bias": {"70": 100}, "max_tokens": FLOOD_CONTEXT - 1}
    [worker] = server.workers()
    for error in interrupt(worker.kill):
        assert (error["type"], "its worker" in error["message"]) == ("server_error", True)
    eventually(lambda: get(server, "/v1/models/flood").status == 200)
    for error in interrupt(stop):
        assert (error["type"], "the server stopped" in error["message"]) == ("server_error", True)
