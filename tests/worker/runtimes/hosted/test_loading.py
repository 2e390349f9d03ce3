"""Scripts that cannot be hosted say why, and the others load as their users would expect."""

import pytest

from tests.support.gates import failure
from tests.support.server import Server
from tests.worker.runtimes.hosted.calling import ask, http
from tests.worker.runtimes.hosted.scripts import add_script, script

pytestmark = pytest.mark.slow

API = """
class Api(ls.LitAPI):
    def predict(self, x):
        return x
"""
LOOP = API + "class Mine(ls.loops.LitLoop): pass"
MIDDLEWARE = API + "class Firewall:\n    def __init__(self, app): pass"
# As in the versions that add middlewares together with the routes.
LATE = "\nclass Late(ls.LitServer):\n    def _register_middleware(self): pass"
REFUSED = {
    "loop": (script(LOOP, "ls.LitServer(Api(loop=Mine()), 'cpu')"), ["the custom loop Mine"]),
    "middleware": (
        script(MIDDLEWARE, "ls.LitServer(Api(), 'cpu', middlewares=[Firewall])"),
        ["the middleware Firewall"],
    ),
    "late_middleware": (
        script(MIDDLEWARE + LATE, "Late(Api(), 'cpu', middlewares=[(Firewall, {})])"),
        ["the middleware Firewall"],
    ),
    "no_generator": (
        script(API, "ls.LitServer(Api(stream=True), 'cpu')"),
        ["yield", "def predict("],
    ),
    "two_classes": (
        script(API + API.replace("Api(", "Other("), None),
        ["Api, Other", "--model-class-name"],
    ),
    "gpu": (script(API, "ls.LitServer(Api(), 'cuda', 1)"), ["--cpu-fallback"]),
    "arguments": ("import litserve, sys\nsys.exit(2)\nlitserve.LitServer()", ["--script-args"]),
}
FLAGS = ["--exit-on-error=false"]


def build(repository):
    for name, (text, _) in REFUSED.items():
        add_script(repository, name, text)


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_its_cause(client, name):
    (status,) = [m for m in client.get_model_repository_index().models if m.name == name]
    assert status.state == "UNAVAILABLE"
    for phrase in REFUSED[name][1]:
        assert phrase in status.reason


def test_a_lone_script_gets_its_name_arguments_siblings_and_api_key(tmp_path):
    (tmp_path / "helper.py").write_text("import sys\nGREETING = sys.argv[1]\n")
    api = "import helper\n" + API.replace("return x", "return helper.GREETING")
    (tmp_path / "my-server.py").write_text(script(api))
    flags = ("--model-name=greeter", "--script-args='good day'")
    with Server(tmp_path / "my-server.py", *flags, env={"LIT_SERVER_API_KEY": "k"}) as server:
        client = server.ready().client()
        assert ask(client, "greeter", {}, headers={"x-api-key": "k"}) == "good day"
        assert (
            failure(ask, client, "greeter", {}, headers={"x-api-key": "j"})[0] == "UNAUTHENTICATED"
        )
        with http(server.http_address) as web:
            assert web.post("/predict", json={}).status_code in (401, 403)
            assert web.post("/predict", json={}, headers={"X-API-Key": "k"}).json() == "good day"


def test_a_scripts_further_apis_follow_its_reloads(repository, serve):
    two = script(API, "ls.LitServer([Api(), Api(api_path='/b')], 'cpu')")
    folder = add_script(repository, "s", two)
    server = serve("--model-control-mode=explicit", "--load-model=s")
    client = server.client()
    assert ask(client, "s_b", 1) == 1
    (folder / "server.py").write_text(two.replace("'/b'", "'/c'"))
    client.load_model("s")
    assert [client.is_model_ready(name) for name in ("s", "s_b", "s_c")] == [True, False, True]
    client.unload_model("s")
    assert not client.is_model_ready("s_c")
    with http(server.http_address) as web:
        assert web.post("/c", json={}).status_code == 404
