"""How to start a worker in a virtual or conda environment, and whether one would run there."""

import asyncio
import contextlib
import os
import shutil
import signal
import site
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from inferlane.core.errors import LoadError
from inferlane.server.pool.launch.process import Launcher

_PACKAGE = Path(__file__).parents[3]
_TIMEOUT_SECONDS = 300.0

# What Triton's sourcing of bin/activate does. An unpacked conda environment may have no such file.
_ACTIVATE = """
activate() {
  for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do
    [ -f "$script" ] && . "$script"
  done
}
activate
export LD_LIBRARY_PATH="$CONDA_PREFIX/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
exec "$@"
"""

# In syntax that any Python can read.
_CHECK = """
import sys
sys.path = [entry for entry in sys.path if entry]
if sys.version_info < (3, 10):
    sys.exit("it has Python %d.%d, and 3.10 or later is needed" % sys.version_info[:2])
try:
    import numpy
except Exception as error:
    if getattr(error, "name", None) == "numpy":
        sys.exit("it has no numpy; install numpy there")
    sys.exit("its numpy cannot be imported: %s" % error)
if tuple(map(int, numpy.__version__.split(".")[:2])) < (1, 23):
    sys.exit("it has numpy %s, and 1.23 or later is needed" % numpy.__version__)
"""


async def launcher_in(folder: Path) -> Launcher:
    """Raises LoadError unless a worker can run there."""
    python = str(_interpreter(folder))
    is_conda = (folder / "conda-meta").is_dir()
    command: tuple[str, ...] = (python,)
    if is_conda:
        command = (shutil.which("bash") or "/bin/sh", "-c", _ACTIVATE, "activate", python)
    variables = _variables(folder, "CONDA_PREFIX" if is_conda else "VIRTUAL_ENV")
    await _run((*command, "-c", _CHECK), variables)
    return Launcher((*command, "-u", str(_PACKAGE / "worker" / "bridge")), variables)


async def relocate(folder: Path) -> None:
    """Runs conda-unpack, which fixes the paths inside an unpacked conda-pack archive."""
    if (script := folder / "bin" / "conda-unpack").exists():
        await _run((str(_interpreter(folder)), str(script)), _variables(folder, "CONDA_PREFIX"))


def _interpreter(folder: Path) -> Path:
    # Not resolved: a virtual environment's is a link, and its place selects the packages.
    candidates = [folder / "bin" / name for name in ("python", "python3")]
    for python in candidates:
        if python.is_file():
            return python
    for python in candidates:
        if python.is_symlink():
            target = os.path.realpath(python)
            raise LoadError(f"its bin/{python.name} is a link to {target}, which does not exist")
    raise LoadError("it has no bin/python, so it is not a virtual or conda environment")


def _variables(folder: Path, marker: str) -> dict[str, str]:
    servers_own = ("PYTHONHOME", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX")
    variables = {name: value for name, value in os.environ.items() if name not in servers_own}
    variables[marker] = str(folder)
    variables["PATH"] = os.pathsep.join((str(folder / "bin"), os.environ.get("PATH", os.defpath)))
    variables["PYTHONNOUSERSITE"] = "1"  # the server may be installed there
    # The operator's code stays in reach, as on Triton, but not the server's packages.
    ours = {os.path.realpath(path) for path in (str(_PACKAGE.parent), *site.getsitepackages())}
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if entries := [entry for entry in entries if entry and os.path.realpath(entry) not in ours]:
        variables["PYTHONPATH"] = os.pathsep.join(entries)
    return variables


async def _run(command: Sequence[str], variables: Mapping[str, str]) -> None:
    """Raises LoadError with the end of what a failed command wrote."""
    with tempfile.TemporaryFile() as errors:  # a child that it left behind would hold a pipe open
        process = subprocess.Popen(  # noqa: ASYNC220 (uvloop would fork, which upsets gRPC)
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            env=variables,
            start_new_session=True,
        )
        try:
            status = await asyncio.to_thread(process.wait, _TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise LoadError(f"its Python did not answer in {_TIMEOUT_SECONDS:.0f} s") from None
        finally:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if status:
            errors.seek(0)
            text = errors.read()[-2000:].decode(errors="replace").strip()
            raise LoadError(text or f"its Python exited with status {status}")
