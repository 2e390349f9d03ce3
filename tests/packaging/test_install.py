"""What a user installs, in a new environment that cannot see the checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.examples import EXAMPLES, QUICKSTART_LINES, ROOT, run_client
from tests.support.programs import require
from tests.support.server import Server

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]

PACKAGES = ("inferlane", "inferlane_client", "inferlane_protocol", "triton_python_backend_utils")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of the source archive, so that a file missing from that shows too."""
    folder = tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(build, check=True)
    [wheel] = folder.glob("*.whl")
    return wheel


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """The folder of programs in a new virtual environment."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "venv"], check=True)
    return tmp_path / "venv/bin"


def install(environment, requirement):
    pip = [sys.executable, "-m", "pip", "--python", environment / "python"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", requirement], check=True)


def assert_serves_the_quickstart(environment):
    python = environment / "python"
    where = "import inferlane; print(inferlane.__file__)"
    installed = Path(subprocess.check_output([python, "-c", where], text=True))
    assert installed.resolve().is_relative_to(environment.parent.resolve())

    with Server(EXAMPLES / "quickstart", command=[environment / "inferlane"]) as server:
        printed = run_client("quickstart", server.ready().address, python=python)
        assert printed.splitlines() == QUICKSTART_LINES
        assert server.stop() == 0


def test_the_wheel_has_the_stubs_and_type_markers_and_nothing_stray(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert {name.partition("/")[0] for name in names} == set(PACKAGES)
    assert {f"{package}/py.typed" for package in PACKAGES} <= names
    for module in ("inference_pb2", "inference_pb2_grpc", "model_config_pb2"):
        assert {f"inferlane_protocol/{module}.py", f"inferlane_protocol/{module}.pyi"} <= names


def test_the_wheel_serves_models(wheel, environment):
    install(environment, wheel)
    assert_serves_the_quickstart(environment)


def test_an_install_from_git_serves_models(environment):
    """This installs the last commit, so it finds a file that was never added."""
    require("git")
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    install(environment, f"git+{ROOT.as_uri()}")
    assert_serves_the_quickstart(environment)
