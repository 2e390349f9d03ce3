"""The kit: the wheels that travel with the source, and a record of which source that is."""

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from proving import ROOT, CannotRun

KIT = ROOT / ".gpu-kit"
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
MAX_BYTES = 48 << 20  # so that the source and the kit together stay under 64 MiB
# These travel, with the project's dependencies. torch and the like are the GPU machine's own.
_FOR_TESTS = (
    "geventhttpclient",
    "hypothesis",
    "nvidia-ml-py",
    "prometheus-client",
    "psutil",
    "pytest",
    "pytest-timeout",
    "tritonclient[grpc]",
)
_SOURCE = ("benchmarks", "clients/python", "examples", "generated", "scripts", "service", "tests")
_RECORD = KIT / "record.json"


def prepare(python_version: str, machine: str) -> int:
    """Fetches the versions that CI tests, and returns their size in bytes."""
    commit = _git("rev-parse", "--short=12", "HEAD")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    # pip takes only the tags that it is given. glibc 2.28 is also what torch's wheels need.
    tags = ["manylinux1", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, 29))]
    with tempfile.TemporaryDirectory() as scratch:
        _pip(
            "download",
            f"--dest={scratch}",
            "--only-binary=:all:",
            f"--python-version={python_version}",
            *(f"--platform={tag}_{machine}" for tag in tags),
            f"--constraint={ROOT / 'requirements-dev.txt'}",
            *project["dependencies"],
            *_FOR_TESTS,
        )
        # The machine's own torch and SciPy were chosen to fit its own numpy.
        wheels = [each for each in Path(scratch).iterdir() if not each.name.startswith("numpy-")]
        if (size := sum(wheel.stat().st_size for wheel in wheels)) > MAX_BYTES:
            raise CannotRun(f"the wheels take {size >> 20} MiB, and the limit is {MAX_BYTES >> 20}")
        shutil.rmtree(KIT, ignore_errors=True)
        KIT.mkdir()
        for wheel in wheels:
            shutil.move(wheel, KIT)
    if _git("status", "--porcelain"):
        commit += ", with changes that were not committed"
    record = {"commit": commit, "digest": _digest(), "python": python_version}
    _RECORD.write_text(json.dumps(record))
    return size


def install(folder: Path) -> None:
    """Into a folder of its own, which leaves the machine's packages as they are."""
    if (wanted := _record()["python"]) != PYTHON_VERSION:
        raise CannotRun(
            f"the kit is for Python {wanted}, and this is {PYTHON_VERSION}. "
            f"Prepare it again with --python-version {PYTHON_VERSION}"
        )
    options = ("--no-index", "--no-deps", "--no-compile", "--no-cache-dir", f"--target={folder}")
    _pip("install", "--isolated", *options, *map(str, sorted(KIT.glob("*.whl"))))


def commit() -> str:
    record = _record()
    is_same = record["digest"] == _digest()
    return record["commit"] + ("" if is_same else ", but the source has CHANGED since then")


def _record() -> dict[str, str]:
    try:
        return dict(json.loads(_RECORD.read_text()))
    except (OSError, ValueError):
        raise CannotRun(
            f"there is no kit in {KIT}. Run `scripts/prove-gpu --prepare` on a machine with a "
            "network, and copy that folder together with the source"
        ) from None


def _digest() -> str:
    digest = hashlib.sha256()
    for file in sorted(file for folder in _SOURCE for file in (ROOT / folder).rglob("*.py")):
        digest.update(f"{file.relative_to(ROOT)}\0".encode() + file.read_bytes())
    return digest.hexdigest()


def _pip(*arguments: str) -> None:
    quiet = ("--quiet", "--disable-pip-version-check")
    _run(f"pip {arguments[0]}", sys.executable, "-m", "pip", *arguments, *quiet)


def _git(*arguments: str) -> str:
    return _run("git, which names the commit,", "git", *arguments)


def _run(what: str, *command: str) -> str:
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    except OSError as error:
        raise CannotRun(f"{what} cannot be run: {error}") from None
    if done.returncode:
        raise CannotRun(f"{what} failed: {done.stderr.strip()[-1000:]}")
    return done.stdout.strip()
