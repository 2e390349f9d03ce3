"""Cross-site requests, and `--cors-origin`."""

import pytest

from tests.support.server import Server
from tests.support.web import Web, tensor

FRIEND, STRANGER = "https://friend.example", "https://stranger.example"
FLAGS = (
    *("--model-control-mode=explicit", "--load-model=*"),
    *("--cors-origin=HTTPS://Friend.example:443/", "--cors-origin=http://localhost:3000"),
)
ALLOW = "Access-Control-Allow-Origin"
ASKING = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,content-type",
}
CHANGES = [
    *(f"/v2/repository/models/m/{verb}" for verb in ("load", "unload")),
    *("/v2/logging", "/v2/trace/setting", "/v2/models/m/trace/setting"),
    *(
        f"/v2/{kind}sharedmemory/{action}"
        for kind in ("system", "cuda")
        for action in ("region/r/register", "region/r/unregister", "unregister")
    ),
]


def build(repository):
    repository.add("m")


@pytest.fixture
def web(server):
    return Web(server.http_address)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": STRANGER},
        {"Origin": "null"},
        {"Origin": FRIEND + ".stranger.example"},
        {"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_another_site_cannot_change_the_server(web, headers):
    for path in CHANGES:
        reply = web.post(path, b"{}", {**headers, "Content-Type": "text/plain"})
        assert (reply.status, reply.headers[ALLOW]) == (403, None)
        assert "--cors-origin" in reply.refusal()[1]
    assert web.get("/v2/models/m/ready").status == 200


def test_programs_the_servers_own_pages_and_chosen_sites_can(web):
    for headers in (
        {},
        {"Origin": f"http://{web.address}"},
        {"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"},
        {"Origin": FRIEND, "Sec-Fetch-Site": "cross-site"},
        {"Origin": "http://localhost:3000"},
    ):
        assert web.post("/v2/logging", {"log_info": True}, headers).status == 200


@pytest.mark.parametrize(("origin", "allowed"), [(FRIEND, FRIEND), (STRANGER, None)])
def test_only_a_chosen_site_may_read_answers(web, origin, allowed):
    headers = {"Origin": origin}
    replies = [
        web.infer("m", {"inputs": [tensor("X", "FP32", [1], [1])]}, headers),
        web.post("/v2/models/m/generate_stream", {"X": 1}, headers),
        web.call("GET", "/v2/health/live", headers=headers),
        web.call("GET", "/v2/logging", headers=headers),
        web.infer("m", b"{", headers),
        web.call("GET", "/nothing", headers=headers),
        web.call("OPTIONS", "/v2/models/m/infer", headers=headers | ASKING),
    ]
    assert [r.status for r in replies] == [200, 200, 200, 200, 400, 404, 204 if allowed else 405]
    for reply in replies:
        assert (reply.headers[ALLOW], reply.headers.get_all("Vary")) == (allowed, ["Origin"])
    exposed = replies[0].headers.get("Access-Control-Expose-Headers", "")
    assert ("Inference-Header-Content-Length" in exposed) == bool(allowed)


def test_a_star_opens_use_but_not_control_and_a_preflight_needs_no_token(serve):
    web = Web(serve("--cors-origin=*", env={"INFERLANE_AUTH_TOKEN": "t"}).http_address)
    headers = {"Origin": STRANGER}
    reply = web.call("OPTIONS", "/v2/models/m/infer", headers=headers | ASKING)
    assert (reply.status, reply.headers[ALLOW]) == (204, "*")
    assert reply.headers["Access-Control-Allow-Methods"] == "POST"
    assert reply.headers["Access-Control-Allow-Headers"] == "authorization, content-type"
    reply = web.call("GET", "/v2", headers=headers)
    assert (reply.status, reply.headers[ALLOW]) == (401, "*")
    assert web.post("/v2/logging", {}, headers | {"Authorization": "Bearer t"}).status == 403


def test_what_is_no_origin_stops_the_start(repository):
    with Server(repository.path, "--cors-origin=friend.example/app") as server:
        assert server.wait() == 2
    assert "expected an origin such as" in server.log
