"""EXECUTION_ENV_PATH, with virtual environments and archives made here."""

import io
import json
import os
import re
import sysconfig
import tarfile
import venv
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support.control import EXPLICIT, answer, pid
from tests.support.gates import failure
from tests.support.models import X_TO_Y, out, parameter
from tests.support.server import eventually

FLAGS = (EXPLICIT,)
INSIDE = "$$TRITON_MODEL_DIRECTORY"
GROUP = parameter("inferlane.worker_group", "g")
REPORTS = """
import importlib.util, shutil
import only_here

class TritonPythonModel:
    def execute(self, requests):
        names = ("grpc", "click", "pytest", "operators_own")
        visible = [name for name in names if importlib.util.find_spec(name)]
        print(json.dumps({"visible": visible, "python": shutil.which("python")}))
        return [reply(Y=np.float32([only_here.VALUE]), PID=np.array([os.getpid()]))]
"""


def build(repository):
    pass


def make_environment(folder, value=7, *, with_numpy=True):
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "only_here.py").write_text(f"VALUE = {value}")
    for path in Path(np.__file__).parents[1].glob("numpy*") if with_numpy else ():
        (packages / path.name).symlink_to(path)
    return folder


def pack(folder, archive):
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, ".")
    return archive


def add(repository, name, environment, config=""):
    config += X_TO_Y + out("PID", "INT64") + parameter("EXECUTION_ENV_PATH", environment)
    return repository.add(name, REPORTS, config).parent


def refusal(client, name):
    status, message = failure(client.load_model, name)
    assert status == "INVALID_ARGUMENT"
    return message


def test_a_model_sees_its_own_packages_and_none_of_the_servers(repository, serve, tmp_path):
    folder = make_environment(add(repository, "m", f"{INSIDE}/my env") / "my env")
    (tmp_path / "operators_own.py").touch()
    path = [os.environ.get("PYTHONPATH", ""), sysconfig.get_path("purelib"), str(tmp_path)]
    server = serve(env={"PYTHONPATH": os.pathsep.join(path)})
    assert answer(server.client(), "m") == 7
    report = json.loads(server.wait_for_log(r"\[m\] (\{.*)")[1])
    assert report["python"] == str(folder / "bin/python")
    assert report["visible"] == ["operators_own"]


def test_a_killed_worker_comes_back_in_its_environment(server, client, tmp_path):
    add(server.repository, "killed", make_environment(tmp_path / "env"))
    client.load_model("killed")
    psutil.Process(pid(client, "killed")).kill()
    server.wait_for_log(r"\[killed\] restarted")
    assert answer(client, "killed") == 7


def test_an_archive_is_unpacked_once_and_kept_only_while_it_is_used(repository, serve, tmp_path):
    archive = pack(make_environment(tmp_path / "env"), tmp_path / "env.tar.gz")
    for name in ("a", "b"):
        add(repository, name, archive)
    (scratch := tmp_path / "scratch").mkdir()
    server = serve(EXPLICIT, "--load-model=*", env={"TMPDIR": str(scratch)})
    client = server.client()
    assert len(list(scratch.iterdir())) == 1
    client.unload_model("a")
    assert answer(client, "b") == 7
    client.unload_model("b")
    eventually(lambda: not any(scratch.iterdir()))

    client.load_model("a")
    assert any(scratch.iterdir())
    server.process.kill()
    eventually(lambda: not any(scratch.iterdir()), "the clean-up after a killed server")


@pytest.mark.parametrize("place", ["inside", "outside"])
def test_a_load_takes_a_replaced_archive(server, client, tmp_path, place):
    name = f"replaced_{place}"
    archive = (server.repository.path / name if place == "inside" else tmp_path) / "env.tar.gz"
    add(server.repository, name, f"{INSIDE}/env.tar.gz" if place == "inside" else archive)
    for value in (1, 2):
        pack(make_environment(tmp_path / str(value), value), archive)
        client.load_model(name)
        assert answer(client, name) == value


def test_a_worker_group_shares_one_environment(server, client, tmp_path):
    first, second = (make_environment(tmp_path / name) for name in ("first", "second"))
    for name, environment in (("g1", first), ("g2", first), ("g3", second)):
        add(server.repository, name, environment, GROUP)
    client.load_model("g1")
    client.load_model("g2")
    assert pid(client, "g1") == pid(client, "g2")
    assert "need the same EXECUTION_ENV_PATH" in refusal(client, "g3")


def dangling(path):
    (path / "bin").mkdir(parents=True)
    (path / "bin/python").symlink_to(path / "gone")


def cut_short(path):
    data = pack(make_environment(path.with_name("whole")), path).read_bytes()
    path.write_bytes(data[: len(data) // 2])


UNUSABLE = {
    "absent": (lambda path: None, "No such file or directory"),
    "plain_folder": (Path.mkdir, "it has no bin/python"),
    "dangling": (dangling, "gone, which does not exist"),
    "no_numpy": (lambda path: make_environment(path, with_numpy=False), "it has no numpy"),
    "not_an_archive": (lambda path: path.write_text("numpy==1.26"), "not a tar archive"),
    "cut_short": (cut_short, "cannot unpack it"),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_an_environment_that_cannot_be_used_is_explained(server, client, tmp_path, name):
    make, cause = UNUSABLE[name]
    make(tmp_path / "env")
    add(server.repository, name, tmp_path / "env")
    message = refusal(client, name)
    assert ".../env (EXECUTION_ENV_PATH)" in message
    server.wait_for_log(re.escape(f"{tmp_path / 'env'} (EXECUTION_ENV_PATH)"))
    assert cause in message


@pytest.mark.parametrize("way", ["absolute", "parent", "symbolic_link", "hard_link"])
def test_an_archive_writes_nothing_outside_its_folder(server, client, tmp_path, way):
    (kept := tmp_path / "kept").write_text("ours")
    members = {
        "absolute": [(str(kept), tarfile.REGTYPE, "")],
        "parent": [("../" * 20 + str(kept), tarfile.REGTYPE, "")],
        "symbolic_link": [("d", tarfile.SYMTYPE, str(tmp_path)), ("d/kept", tarfile.REGTYPE, "")],
        "hard_link": [("f", tarfile.LNKTYPE, str(kept)), ("f", tarfile.REGTYPE, "")],
    }
    with tarfile.open(tmp_path / "env.tar", "w") as tar:
        for name, kind, target in members[way]:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            tar.addfile(member, io.BytesIO())
    add(server.repository, way, tmp_path / "env.tar")
    assert "cannot unpack it" in refusal(client, way)
    assert kept.read_text() == "ours"
