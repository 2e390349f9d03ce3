"""Starts inferlane and its peers on loopback, and measures their processes."""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

OURS, TRITON, EMPTY = "inferlane", "Triton", "empty grpc.aio"
_PEERS = Path(__file__).parent / "peers"
_PATIENCE = 600
_LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server(NamedTuple):
    name: str
    process: psutil.Process
    grpc: int
    http: int
    startup_seconds: float

    def cpu_seconds(self) -> tuple[float, float]:
        """Of its first process, and of them all."""
        times = [sum(process.cpu_times()[:2]) for process in self._processes()]
        return times[0], sum(times)

    def pss(self) -> int:
        return sum(process.memory_full_info().pss for process in self._processes())

    def get(self, path: str) -> bytes:
        with _LOCAL.open(f"http://127.0.0.1:{self.http}{path}", timeout=10) as response:
            return response.read()

    def _processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


def installed() -> list[str]:
    found = {
        TRITON: shutil.which("tritonserver"),
        "LitServe": importlib.util.find_spec("litserve"),
        "KServe": importlib.util.find_spec("kserve"),
        "MLServer": shutil.which("mlserver"),
    }
    return [name for name, present in found.items() if present]


@contextlib.contextmanager
def serving(name: str, repository: Path) -> Iterator[Server]:
    """Only inferlane and Triton serve the repository. The others have the model `add`."""
    with contextlib.ExitStack() as stack:
        ports = _free_ports()
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = stack.enter_context((scratch / "log").open("w+"))
        command, start = _command(name, repository, ports, scratch), time.monotonic()
        process = psutil.Popen(
            command,
            stdout=log,
            stderr=subprocess.STDOUT,
            cwd=scratch,
            start_new_session=True,
        )
        stack.callback(_stop, process)
        server = Server(name, process, ports[0], ports[1], 0.0)
        while not _is_ready(server):
            if process.poll() is not None or time.monotonic() > start + _PATIENCE:
                sys.exit(f"{(scratch / 'log').read_text()[-3000:]}\n{name} did not become ready")
            time.sleep(0.02)
        yield server._replace(startup_seconds=time.monotonic() - start)


def _command(name: str, repository: Path, ports: list[int], scratch: Path) -> list[str]:
    if name in (OURS, TRITON):
        command = [sys.executable, "-m", "inferlane", "serve"] if name == OURS else ["tritonserver"]
        for kind, port in zip(("grpc", "http", "metrics"), ports, strict=True):
            command += [f"--{kind}-port={port}", f"--{kind}-address=127.0.0.1"]
        return [*command, f"--model-repository={repository}"]
    if name != "MLServer":
        file = {EMPTY: "empty", "LitServe": "for_litserve", "KServe": "for_kserve"}[name]
        return [sys.executable, str(_PEERS / f"{file}.py"), *map(str, ports[:2])]
    settings = dict(zip(("grpc_port", "http_port", "metrics_port"), ports, strict=True))
    fastest = {"debug": False, "parallel_workers": 0, "metrics_endpoint": None}
    (scratch / "settings.json").write_text(json.dumps({"host": "127.0.0.1", **settings, **fastest}))
    model = {"name": "add", "implementation": "for_mlserver.Add"}
    (scratch / "model-settings.json").write_text(json.dumps(model))
    shutil.copy(_PEERS / "for_mlserver.py", scratch)
    return ["mlserver", "start", str(scratch)]


def _is_ready(server: Server) -> bool:
    paths = {OURS: "/v2/health/ready", TRITON: "/v2/health/ready", "LitServe": "/health"}
    try:
        if server.name != EMPTY:
            server.get(paths.get(server.name, "/v2/models/add/ready"))
        if server.name != "LitServe":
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
