"""The `inferlane` command: its flags, its environment and what it prints as it starts."""

import re
import socket
import subprocess
import urllib.request

import pytest

from inferlane import __version__
from tests.support.clients import floats, infer
from tests.support.models import DECOUPLED, X_TO_Y, step
from tests.support.server import COMMAND, PATIENCE, Server

VERBOSE = """
class TritonPythonModel:
    def initialize(self, args):
        pb_utils.Logger.log_verbose("a detail")
        pb_utils.Logger.log_info("the gist")
"""


def run(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=PATIENCE)


def refusal(*flags, status=2, **options):
    """The log of a server that does not start."""
    with Server(*flags, **options) as server:
        assert server.wait() == status
    assert "Traceback" not in server.log
    return server.log


def test_version_and_help():
    assert run("--version").stdout == f"inferlane, version {__version__}\n"
    text = run("serve", "-h").stdout
    assert "--model-repository" in text
    assert "--pinned-memory-pool-byte-size" not in text


@pytest.mark.parametrize(
    "flags",
    [
        ("--model-repository={}",),
        ("--model-store", "{}"),
        ("--model-repo={}",),
        ("--cpu-fallback", "{}"),
        ("--allow-metrics", "{}"),
        ("--exit-on-error", "1", "--", "{}"),
    ],
    ids=" ".join,
)
def test_ways_to_name_the_repository(repository, flags):
    repository.add("m")
    with Server(*(flag.format(repository.path) for flag in flags)) as server:
        assert server.ready().client().is_model_ready("m")


@pytest.mark.parametrize("flags", [("--allow-http=False",), ("--allow-http", "0")], ids=" ".join)
def test_booleans_in_tritons_spellings(serve, flags):
    server = serve(*flags)
    assert server.client().is_server_ready()
    assert "HTTP" not in server.log


def test_http_alone(serve):
    server = serve("--allow-grpc=off")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{server.http_address}/v2/health/ready") as response:
        assert response.status == 200
    assert "gRPC" not in server.log


def test_the_environment_sets_flags_and_the_command_line_wins(repository):
    repository.add("m", VERBOSE)
    environment = {
        "INFERLANE_MODEL_REPOSITORY": str(repository.path),
        "INFERLANE_ALLOW_HTTP": "false",
        "INFERLANE_ALLOW_GRPC": "false",
        "INFERLANE_LOG_VERBOSE": "1",
    }
    with Server("--allow-grpc", env=environment) as server:
        assert server.ready().client().is_model_ready("m")
        server.wait_for_log(r"\[m\] a detail")
        assert "HTTP" not in server.log


def test_the_variables_that_kubernetes_sets_for_a_service_are_not_flags(serve):
    server = serve(env={"INFERLANE_METRICS_PORT": "tcp://127.0.0.1:8002"})
    assert "WARNING" not in server.log


def test_verbose_messages_are_hidden_by_default(repository, serve):
    repository.add("m", VERBOSE)
    server = serve()
    server.wait_for_log(r"\[m\] the gist")
    assert "a detail" not in server.log


def test_ports_are_on_loopback_and_one_address_may_differ(serve):
    server = serve("--grpc-address=localhost")
    assert server.http_address.startswith("127.0.0.1:")
    assert server.address.startswith("localhost:")
    assert server.client().is_server_live()


def test_tuning_flags_share_one_warning_and_harmless_values_pass(serve):
    server = serve(
        *("--pinned-memory-pool-byte-size", "1024", "--enable-peer-access"),
        *("--backend-config=python,shm-default-byte-size=1", "--backend-config=a,b=c"),
        *("--model-control-mode=none", "--grpc-use-ssl", "false"),
    )
    assert re.findall(r"WARNING (.*)", server.log) == [
        "these flags have no effect here: "
        "--backend-config, --enable-peer-access, --pinned-memory-pool-byte-size"
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grpc-use-ssl"], "TLS needs --grpc-server-cert and --grpc-server-key"),
        (["--reuse-grpc-port", "1"], "--reuse-grpc-port=1 is not supported"),
        (["--grpc-server-key=key.pem"], "the gRPC certificates need --grpc-use-ssl"),
        (["--http-restricted-api=health:k=v"], "restrict calls with --auth-token-file"),
        (["--load-model=add"], "--load-model needs --model-control-mode=explicit"),
        (["--grpc-prot=1"], "--grpc-port"),
        (["--grpc-port=70000"], "0<=x<=65535"),
        (["--front-ends=0"], "'--front-ends': 0 is not in the range 1<=x<=64"),
        (["--front-ends=auto"], "'--front-ends': 'auto' is not a valid integer"),
        (["--exit-on-error=maybe"], "'maybe' is not a valid boolean"),
        (["--log-verbose=loud"], "Invalid value for '--log-verbose'"),
        (["--allow-grpc=0", "--allow-http=0"], "cannot both be false"),
        (["--model-repository=no/such/folder"], "'no/such/folder' does not exist"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_refused_flags(repository, flags, message):
    assert message in refusal(repository.path, *flags)


def test_an_empty_host_is_refused():
    assert "'--host': it is empty" in refusal("--host=")


def test_a_security_flag_in_the_environment_is_refused_too(repository):
    log = refusal(repository.path, env={"INFERLANE_GRPC_RESTRICTED_PROTOCOL": "health:k=hush"})
    assert "--grpc-restricted-protocol is not supported" in log
    assert "hush" not in log


def test_a_repository_is_required():
    assert "give a model repository" in refusal()


@pytest.mark.parametrize("flag", ["--grpc-port", "--http-port"])
def test_a_port_in_use_is_named_before_any_model_loads(repository, flag):
    repository.add("m")
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as holder:
        port = holder.getsockname()[1]
        log = refusal(repository.path, f"{flag}={port}", status=1)
    assert re.search(rf"^Error: .*{port}.*{flag}", log, re.MULTILINE)
    assert "loading" not in log


def test_start_up_shows_progress_and_then_a_table(repository, serve):
    slow = """
    class TritonPythonModel:
        def initialize(self, args):
            wait_for_file("go")
    """
    batched = X_TO_Y + "max_batch_size: 8 dynamic_batching {} instance_group { count: 2 }"
    repository.add("batched", config=batched)
    repository.add("slow", slow, X_TO_Y + DECOUPLED)
    repository.add_ensemble("chain", X_TO_Y, step("slow", {"X": "X"}, {"Y": "Y"}))
    server = serve(wait=False, env={"CUDA_VISIBLE_DEVICES": ""})
    server.wait_for_log(r"\[batched\] loaded in [\d.]+ s \(1 of 3\)")
    server.wait_for_log(r"still loading after \d+ s: chain, slow$")

    client = server.client()
    assert client.is_server_live()
    assert not client.is_server_ready()
    states = {model.name: model.state for model in client.get_model_repository_index().models}
    assert states == {"batched": "READY", "chain": "LOADING", "slow": "LOADING"}
    assert infer(client, "batched", {"X": floats([1])})["Y"].item() == 2

    repository.touch("slow", "go")
    for line in (
        r"batched +1 +READY +python, 2 on CPU, batches of up to 8",
        r"chain +1 +READY +ensemble, 1 step, streams",
        r"slow +1 +READY +python, 1 on CPU, streams",
        rf"gRPC  {server.address}",
        rf"HTTP  http://{server.http_address}/v2/health/ready",
        rf"Try   grpcurl .*batched.* {server.address} \S+",
    ):
        server.wait_for_log(rf"^  {line} *$")
    assert client.is_server_ready()


def test_the_table_keeps_a_long_reason_whole_and_control_characters_out(repository, serve):
    repository.add("m", r'raise ValueError("\x07" + "x" * 300 + "!")')
    log = serve("--exit-on-error=false").log
    table = log[log.index("Runs as") :]
    assert r"\x07" + "x" * 300 + "!" in "".join(table.split())
    assert "\x07" not in log
