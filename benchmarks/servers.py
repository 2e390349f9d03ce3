"""Starts inferlane and its peers on loopback, and measures their processes."""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

OURS, TRITON, EMPTY = "inferlane", "Triton", "empty grpc.aio"
INFINITY, LLAMA_CPP = "infinity", "llama.cpp"
PEERS = Path(__file__).parent / "peers"
_PATIENCE = 600
_LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))

T = TypeVar("T")


class Server(NamedTuple):
    name: str
    process: psutil.Process
    grpc: int
    http: int
    startup_seconds: float
    log: Path

    def cpu_seconds(self) -> tuple[float, float]:
        """Of its first process, and of them all."""
        times = self._of_each(psutil.Process.cpu_times)
        return sum(times[0][:2]), sum(sum(each[:4]) for each in times)  # with ended children

    def pss(self) -> int:
        return sum(self._of_each(lambda process: process.memory_full_info().pss))

    def reset_peak_rss(self) -> None:
        self._of_each(lambda process: Path(f"/proc/{process.pid}/clear_refs").write_text("5"))

    def peak_rss(self) -> int:
        """The sum of its processes' peaks, which the kernel keeps, so nothing has to sample."""
        status = "".join(self._of_each(lambda each: Path(f"/proc/{each.pid}/status").read_text()))
        return 1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+)", status)))

    def get(self, path: str, body: bytes | None = None) -> bytes:
        """With a body it is a POST."""
        with _LOCAL.open(f"http://127.0.0.1:{self.http}{path}", body, timeout=10) as response:
            return response.read()

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def command_lines(self) -> dict[psutil.Process, list[str]]:
        return dict(self._of_each(lambda process: (process, process.cmdline())))

    def _of_each(self, read: Callable[[psutil.Process], T]) -> list[T]:
        """A child may end meanwhile, as an idle fork server or an evicted model's worker does."""
        main, *children = self.processes()
        values = [read(main)]
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                values.append(read(child))
        return values


def installed() -> list[str]:
    found = {
        TRITON: shutil.which("tritonserver"),
        "LitServe": importlib.util.find_spec("litserve"),
        "KServe": importlib.util.find_spec("kserve"),
        "MLServer": shutil.which("mlserver"),
    }
    return [name for name, present in found.items() if present]


def serving(
    name: str, repository: Path, *flags: str, source: Path | None = None
) -> contextlib.AbstractContextManager[Server]:
    """Only inferlane and Triton serve the repository. The others have the model `add`.

    `source` is a folder with a copy of the package `inferlane`, to run in its place.
    """
    prefix = []
    if source:
        path = os.pathsep.join(filter(None, [str(source), os.environ.get("PYTHONPATH")]))
        prefix = ["env", f"PYTHONPATH={path}"]
    return running(name, lambda *where: [*prefix, *_command(name, repository, *where), *flags])


@contextlib.contextmanager
def running(name: str, command_for: Callable[[list[int], Path], list[str]]) -> Iterator[Server]:
    """`command_for` takes the ports for gRPC, HTTP and metrics, and a scratch folder."""
    with contextlib.ExitStack() as stack:
        ports = _free_ports()
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = stack.enter_context((scratch / "log").open("w+"))
        command, start = command_for(ports, scratch), time.monotonic()
        process = psutil.Popen(
            command,
            stdout=log,
            stderr=subprocess.STDOUT,
            cwd=scratch,
            start_new_session=True,
        )
        stack.callback(_stop, process)
        server = Server(name, process, ports[0], ports[1], 0.0, scratch / "log")
        while not _is_ready(server):
            if process.poll() is not None or time.monotonic() > start + _PATIENCE:
                sys.exit(f"{server.log.read_text()[-3000:]}\n{name} did not become ready")
            time.sleep(0.02)
        yield server._replace(startup_seconds=time.monotonic() - start)


def v2_command(name: str, ports: list[int]) -> list[str]:
    """Starts inferlane or Triton, once it is told what to serve."""
    command = [sys.executable, "-m", "inferlane", "serve"] if name == OURS else ["tritonserver"]
    for kind, port in zip(("grpc", "http", "metrics"), ports, strict=True):
        command += [f"--{kind}-port={port}", f"--{kind}-address=127.0.0.1"]
    return command


def _command(name: str, repository: Path, ports: list[int], scratch: Path) -> list[str]:
    if name in (OURS, TRITON):
        return [*v2_command(name, ports), f"--model-repository={repository}"]
    if name != "MLServer":
        file = {EMPTY: "empty", "LitServe": "for_litserve", "KServe": "for_kserve"}[name]
        return [sys.executable, str(PEERS / f"{file}.py"), *map(str, ports[:2])]
    settings = dict(zip(("grpc_port", "http_port", "metrics_port"), ports, strict=True))
    fastest = {"debug": False, "parallel_workers": 0, "metrics_endpoint": None}
    (scratch / "settings.json").write_text(json.dumps({"host": "127.0.0.1", **settings, **fastest}))
    model = {"name": "add", "implementation": "for_mlserver.Add"}
    (scratch / "model-settings.json").write_text(json.dumps(model))
    shutil.copy(PEERS / "for_mlserver.py", scratch)
    return ["mlserver", "start", str(scratch)]


def _is_ready(server: Server) -> bool:
    http_only = dict.fromkeys(("LitServe", INFINITY, LLAMA_CPP), "/health")
    paths = {OURS: "/v2/health/ready", TRITON: "/v2/health/ready", **http_only}
    try:
        if server.name != EMPTY:
            server.get(paths.get(server.name, "/v2/models/add/ready"))
        if server.name not in http_only:
            socket.create_connection(("127.0.0.1", server.grpc), 1).close()
    except OSError:
        return False
    return True


def _stop(process: psutil.Popen) -> None:
    with contextlib.suppress(psutil.Error):
        process.terminate()
        process.wait(15)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _free_ports() -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        return [each.getsockname()[1] for each in sockets]
