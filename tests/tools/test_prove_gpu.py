"""scripts/prove-gpu, on a small tree that has no .git, with a stand-in for nvidia-smi."""

import os
import shutil
import subprocess
import sys
import zipfile

import psutil
import pytest

from scripts.proving.parts import PARTS, files_of, may_have_gpu_tests
from tests.support.examples import ROOT
from tests.support.server import PATIENCE, eventually

pytestmark = pytest.mark.slow

# It shows memory in use once a test has made the file `busy`, which it then takes away.
_NVIDIA_SMI = """#!/bin/sh
case $1 in
  *name*) echo "Pretend GPU, 1000, 1.2" ;;
  *) if rm "$TREE/busy" 2>/dev/null; then echo 500; else echo 0; fi ;;
esac
"""
_HEAD = """
import os, pathlib, subprocess, time
import pytest
import only_in_the_kit

gpu = pytest.mark.gpu
BOTH = pytest.mark.parametrize("kind", ["simulated", pytest.param("cuda", marks=gpu)])

def use_the_gpu():
    (busy := pathlib.Path("busy")).touch()
    while busy.exists():
        time.sleep(0.01)
"""
_TESTS = {
    "worker/devices/test_contract.py": """
@BOTH
def test_good(kind):
    if kind == "cuda":
        use_the_gpu()

@gpu
def test_absent():
    pytest.skip("it needs two GPUs")

def test_for_the_cpu():
    assert False
""",
    "worker/devices/test_new.py": """
@BOTH
def test_bad(kind):
    raise ValueError(f"wrong on {kind}")
""",
    "worker/devices/test_broken.py": "import not_installed",
    "worker/devices/test_guards.py": "@gpu\ndef test_idle(): pass",
    "worker/runtimes/transformers/test_text.py": "@gpu\ndef test_text(): pytest.skip('no')",
    "elsewhere/test_hang.py": """
@gpu
def test_hang():
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    pathlib.Path("child").write_text(str(child.pid))
    child.wait()
""",
}
# Stands for pip's download, since the real one needs a network.
_PREPARE = """
import sys
sys.path.insert(0, "scripts")
from proving import kit
kit._pip = lambda *arguments: None
kit.prepare(kit.PYTHON_VERSION, "x86_64")
"""


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """The tree, and its commit."""
    tree = tmp_path_factory.mktemp("tree")
    shutil.copytree(ROOT / "scripts", tree / "scripts")
    for name in ("pyproject.toml", ".gitignore"):
        shutil.copy(ROOT / name, tree)
    for name, text in _TESTS.items():
        (file := tree / "tests" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(_HEAD + text)
    (tree / "tests/test_other.py").write_text("import not_installed")
    (tree / "nvidia-smi").write_text(_NVIDIA_SMI)
    (tree / "nvidia-smi").chmod(0o755)
    git = "git -c user.name=a -c user.email=a@example.com -c commit.gpgsign=false"
    script = f"git init -q; git add .; {git} commit -qm a; git rev-parse --short=12 HEAD"
    commit = subprocess.check_output(["sh", "-ec", script], cwd=tree, text=True).strip()
    subprocess.run([sys.executable, "-c", _PREPARE], cwd=tree, check=True)
    shutil.rmtree(tree / ".git")
    with zipfile.ZipFile(tree / ".gpu-kit/kit-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("only_in_the_kit.py", "")
        wheel.writestr("kit-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: kit\nVersion: 1")
        wheel.writestr("kit-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("kit-1.dist-info/RECORD", "")
    return tree, commit


@pytest.fixture
def tree(prepared, tmp_path):
    return shutil.copytree(prepared[0], tmp_path / "tree")


def prove(tree, *arguments, status):
    env = {**os.environ, "PATH": f"{tree}:{os.environ['PATH']}", "TREE": str(tree)}
    command = [sys.executable, tree / "scripts/prove-gpu", *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert done.returncode == status, done.stdout + done.stderr
    report = (tree / "gpu-report/report.md").read_text()
    assert report in done.stdout
    return report


def test_it_goes_on_after_each_kind_of_failure(tree, prepared):
    report = prove(tree, "features", "text", "guards", "pool", status=1)
    for expected in (
        "- Result: FAILED. 1 of the 7 parts passed",
        f"- Commit: {prepared[1]}\n",
        "- GPU: Pretend GPU, 1000 MiB, driver 1.2",
        "| features | FAILED | 2 failed |",
        "| text | FAILED: it ran no test | 1 skipped |",
        "| guards | FAILED: it used no GPU | 1 passed |",
        "| pool | passed | 1 passed, 1 skipped |",
        "| rest | not asked for |",
        "`test_new.py::test_bad[cuda]`. ValueError: wrong on cuda",
        "`test_broken.py`. ModuleNotFoundError: No module named 'not_installed'",
        "`test_contract.py::test_absent`. it needs two GPUs",
    ):
        assert expected in report


def test_a_part_is_stopped_at_its_limit_with_all_that_it_started(tree):
    report = prove(tree, "rest", "--limit=6", status=1)
    assert "| rest | FAILED: its time ran out | 1 not finished |" in report
    child = int((tree / "child").read_text())

    def has_ended():
        try:
            return psutil.Process(child).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(has_ended)


def test_a_rehearsal_cannot_be_taken_for_a_result(tree):
    (tree / "scripts/proving/new.py").touch()
    report = prove(tree, "--simulated", "pool", "guards", status=0)
    assert report.startswith("# REHEARSAL: no GPU was used")
    assert "but the source has CHANGED" in report
    assert "Pretend GPU" not in report
    assert "| pool | rehearsed | 1 skipped, 1 passed |" in report
    assert "| guards | not rehearsed: it ran no test | 1 skipped |" in report


@pytest.mark.parametrize(
    ("file", "text", "error"),
    [
        ("nvidia-smi", "#!/bin/sh\nexit 9", "no GPU was found"),
        (".gpu-kit/record.json", "", "scripts/prove-gpu --prepare"),
        (".gpu-kit/record.json", '{"commit": "", "digest": "", "python": "3.0"}', "Python 3.0"),
    ],
)
def test_it_says_what_is_missing(tree, file, text, error):
    (tree / file).write_text(text)
    report = prove(tree, status=1)
    assert error in report
    assert "FAILED. 0 of the 7 parts passed" in report


def test_each_file_of_gpu_tests_is_in_one_part():
    files = [ROOT / file for part in PARTS for file in files_of(part, ROOT)]
    assert sorted(files) == sorted(filter(may_have_gpu_tests, ROOT.glob("tests/**/test_*.py")))
    assert all(files_of(part, ROOT) for part in PARTS if part.tests)


def test_a_package_named_scripts_on_the_machine_does_not_hide_ours(tmp_path):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts" / "__init__.py").touch()
    command = [sys.executable, "-c", "import scripts.proving.parts"]
    done = subprocess.run(command, cwd=ROOT, env={**os.environ, "PYTHONPATH": str(tmp_path)})
    assert done.returncode == 0
