"""What is in deploy/: its command lines run, and a real API server accepts its manifests."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib

import grpc
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.certificates import Authority
from tests.support.daemons import free_ports, running
from tests.support.examples import QUICKSTART_LINES, ROOT, run_client
from tests.support.programs import require
from tests.support.server import COMMAND, PATIENCE, Server, eventually
from tests.support.web import Web

pytestmark = pytest.mark.slow

DEPLOY = ROOT / "deploy"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DEPLOYMENT = yaml.safe_load((DEPLOY / "base/deployment.yaml").read_text())
POD = DEPLOYMENT["spec"]["template"]["spec"]
RUNTIME = yaml.safe_load((DEPLOY / "kserve/serving-runtime.yaml").read_text())


def instructions(name):
    return re.findall(rf"^{name} (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)


COMMAND_LINES = {
    "image": json.loads(instructions("CMD")[0]),
    "deployment": POD["containers"][0]["args"],
    "kserve": RUNTIME["spec"]["containers"][0]["args"],
}


def start(arguments, models, home):
    """As the image would, but with these folders, on loopback, and without the drain delay."""
    assert json.loads(instructions("ENTRYPOINT")[0]) == [*PROJECT["scripts"]]
    env = dict(pair.split("=") for line in instructions("ENV") for pair in shlex.split(line))
    assert (env["HOME"], env["INFERLANE_HOST"]) == ("/tmp", "0.0.0.0")
    verb, _, *flags = arguments
    assert verb == "serve"
    flags += ["--grpc-port=0", "--http-port=0", "--drain-delay-secs=0"]
    env |= {"HOME": str(home), "INFERLANE_HOST": "127.0.0.1"}
    return Server(models, *flags, command=COMMAND, env=env, cwd="/")


def grpc_address(server):
    return server.wait_for_log(r"listening for gRPC on ([\d.:]+)")[1]


@pytest.mark.parametrize("name", COMMAND_LINES)
def test_the_command_line_serves(name, tmp_path):
    with start(COMMAND_LINES[name], ROOT / "examples/quickstart", tmp_path) as server:
        server.wait_for_log(r'^  gRPC  |"started"')
        assert run_client("quickstart", grpc_address(server)).splitlines() == QUICKSTART_LINES
        assert server.stop() == 0
    assert "WARNING" not in server.log


def test_a_pod_that_loads_is_live_and_not_ready(repository, tmp_path):
    repository.add("slow", "wait_for_file('go')\nclass TritonPythonModel:\n    execute = print")
    with (
        start(COMMAND_LINES["deployment"], repository.path, tmp_path) as server,
        grpc.insecure_channel(grpc_address(server)) as channel,
    ):

        def passes(probe):
            service = POD["containers"][0][f"{probe}Probe"]["grpc"].get("service", "")
            request = health_pb2.HealthCheckRequest(service=service)
            response = health_pb2_grpc.HealthStub(channel).Check(request, PATIENCE)
            return response.status == response.SERVING

        assert (passes("startup"), passes("liveness"), passes("readiness")) == (True, True, False)
        repository.touch("slow", "go")
        eventually(lambda: passes("readiness"))


def test_a_kserve_pod_that_loads_is_not_ready(repository, tmp_path):
    repository.add("slow", "wait_for_file('go')\nclass TritonPythonModel:\n    execute = print")
    probe = RUNTIME["spec"]["containers"][0]["readinessProbe"]["httpGet"]
    assert f"--http-port={probe['port']}" in COMMAND_LINES["kserve"]
    with start(COMMAND_LINES["kserve"], repository.path, tmp_path) as server:
        web = Web(server.wait_for_log(r"listening for HTTP on ([\d.:]+)")[1])
        assert web.get(probe["path"]).status >= 400
        repository.touch("slow", "go")
        eventually(lambda: web.get(probe["path"]).status == 200)


def test_a_pod_is_given_the_time_to_drain():
    flags = dict(flag.split("=") for flag in COMMAND_LINES["deployment"][2:])
    delay, exit_timeout = int(flags["--drain-delay-secs"]), int(flags["--exit-timeout-secs"])
    probe = POD["containers"][0]["readinessProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] < delay
    assert delay + exit_timeout < POD["terminationGracePeriodSeconds"]


@pytest.mark.external
def test_the_files_that_the_image_copies_make_a_wheel(tmp_path):
    for source in (path for line in instructions("COPY") for path in line.split()[:-1]):
        copy = shutil.copytree if (ROOT / source).is_dir() else shutil.copy
        copy(ROOT / source, tmp_path / source)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-w", tmp_path], check=True)
    [extras] = re.findall(r"EXTRAS=(\S+)", " ".join(instructions("ARG")))
    assert set(extras.split(",")) <= PROJECT["optional-dependencies"].keys()


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Calls an API server of the test's own, in a namespace that is held to `restricted`."""
    folder = tmp_path_factory.mktemp("kubernetes")
    port, *etcd_ports = free_ports(3)
    clients, peers = (f"http://127.0.0.1:{each}" for each in etcd_ports)
    authority = Authority(folder, "cluster")
    pair = authority.issue("server")
    (folder / "tokens").write_text("secret,admin,1,system:masters\n")
    (folder / "config").touch()
    etcd = (
        *(f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"),
        *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
        *(f"--initial-cluster=default={peers}", "--unsafe-no-fsync"),
    )
    api_server = (
        *(f"--etcd-servers={clients}", f"--secure-port={port}", "--token-auth-file=tokens"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
        *(f"--tls-cert-file={pair.cert}", f"--tls-private-key-file={pair.key}"),
        f"--service-account-key-file={pair.cert}",
        f"--service-account-signing-key-file={pair.key}",
        *("--service-account-issuer=test", "--service-cluster-ip-range=10.0.0.0/24"),
        *("--endpoint-reconciler-type=none", "--disable-admission-plugins=ServiceAccount"),
    )
    command = (
        *(require("kubectl"), "--kubeconfig=config", f"--server=https://127.0.0.1:{port}"),
        *(f"--certificate-authority={authority.file}", "--token=secret", "--warnings-as-errors"),
    )

    def call(*arguments, given=()):
        text, env = yaml.safe_dump_all(given), {"HOME": str(folder)}
        return subprocess.run(
            [*command, *arguments], input=text, text=True, capture_output=True, cwd=folder, env=env
        )

    with running(folder, "etcd", *etcd), running(folder, "kube-apiserver", *api_server):
        labels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        eventually(lambda: not call("get", "--raw=/readyz").returncode, "the API server")
        eventually(lambda: not call("label", "namespace", "default", *labels).returncode)
        yield call


def complaints(kubectl, *objects):
    result = kubectl("apply", "--dry-run=server", "--validate=strict", "-f", "-", given=objects)
    assert bool(result.returncode) == bool(result.stderr)
    return result.stderr


def built(kubectl, name):
    return {o["kind"]: o for o in yaml.safe_load_all(kubectl("kustomize", DEPLOY / name).stdout)}


def as_pod(spec):
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}


@pytest.mark.external
def test_the_api_server_accepts_the_base(kubectl):
    base = built(kubectl, "base")
    assert base.keys() == {
        "Deployment",
        "Service",
        "HorizontalPodAutoscaler",
        "PodDisruptionBudget",
    }
    assert not complaints(kubectl, *base.values())
    labels = DEPLOYMENT["spec"]["template"]["metadata"]["labels"]
    assert base["Service"]["spec"]["selector"] == labels
    assert base["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    assert "unknown field" in complaints(kubectl, as_pod({**POD, "misspelt": 1}))
    assert "PodSecurity" in complaints(kubectl, as_pod({**POD, "securityContext": {}}))


@pytest.mark.external
def test_the_istio_overlay_builds_and_its_routes_have_subsets(kubectl):
    overlay = built(kubectl, "istio")
    rule, routes = overlay.pop("DestinationRule")["spec"], overlay.pop("VirtualService")["spec"]
    assert not complaints(kubectl, *overlay.values())
    used = [way["destination"] for route in routes["http"] for way in route["route"]]
    assert {(each["host"], each["subset"]) for each in used} == {
        (overlay["Service"]["metadata"]["name"], subset["name"]) for subset in rule["subsets"]
    }


@pytest.mark.external
def test_the_serving_runtime_has_kserves_fields_and_makes_a_pod(kubectl):
    # In a process of its own, since kserve's stubs clash with tritonclient's.
    program = (
        "from kserve import models as m\n"
        "for kind in m.V1alpha1ServingRuntimeSpec, m.V1alpha1SupportedModelFormat:\n"
        "    print(*kind.attribute_map.values())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    of_spec, of_format = (set(line.split()) for line in printed.splitlines())
    spec = RUNTIME["spec"]
    assert spec.keys() <= of_spec
    assert all(entry.keys() <= of_format for entry in spec["supportedModelFormats"])
    assert not complaints(kubectl, as_pod({key: spec[key] for key in ("containers", "volumes")}))
