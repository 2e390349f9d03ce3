"""Runs real Triton on a repository."""

import contextlib
import socket
import subprocess

from tests.support.daemons import free_ports
from tests.support.programs import require
from tests.support.server import PATIENCE, eventually

_LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def run_triton(repository, log, *flags):
    """Gives its gRPC, HTTP and metrics addresses, once every model has loaded or failed to."""
    ports = grpc_port, http_port, metrics_port = free_ports(3)
    command = [
        require("tritonserver"),
        f"--model-repository={repository}",
        *(f"--grpc-address={_LOOPBACK}", f"--grpc-port={grpc_port}"),
        *(f"--http-address={_LOOPBACK}", f"--http-port={http_port}"),
        *(f"--metrics-address={_LOOPBACK}", f"--metrics-port={metrics_port}"),
        *("--exit-timeout-secs=5", *flags),
    ]
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    try:
        # It listens only after loading, and for metrics last.
        eventually(
            lambda: "Started Metrics Service" in log.read_text() or process.poll() is not None,
            "Triton to start",
        )
        assert process.poll() is None, log.read_text()
        eventually(lambda: all(map(_accepts, ports)), "Triton to open the ports that it announced")
        yield [f"{_LOOPBACK}:{port}" for port in ports]
    finally:
        process.terminate()  # so that it removes its files from /dev/shm
        try:
            process.wait(PATIENCE)
        finally:
            process.kill()


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex((_LOOPBACK, port)) == 0
