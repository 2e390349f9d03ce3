"""Runs `inferlane serve` as a user does, and watches its log."""

import os
import re
import signal
import subprocess
import sys
import threading
import time

import psutil
import tritonclient.grpc as triton

PATIENCE = 60
COMMAND = (sys.executable, "-m", "inferlane")
# Set this to run any test against a server with several front ends.
FRONT_ENDS_VARIABLE = "TEST_FRONT_ENDS"
_NO_WORKER = r"front end \d+|fork server"


def eventually(condition, what="the condition"):
    """For the few things that announce nothing, such as the end of another process."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


def label_of(process):
    """What `ps` shows last: a worker's model, "front end N" or "fork server"."""
    try:
        return next(filter(None, reversed(process.cmdline())), "").rstrip()
    except psutil.Error:
        return ""


def _is_front_end(process):
    return label_of(process).startswith("front end ")


def _is_fork_server(process):
    return label_of(process) == "fork server"


class Server:
    """A context manager. `flags` follow `serve`; the ports are free ones unless they say."""

    def __init__(self, *flags, command=COMMAND, env=None, cwd=None):
        self.process = subprocess.Popen(
            [
                *command,
                "serve",
                "--grpc-port=0",
                "--http-port=0",
                "--metrics-port=0",
                *([f"--front-ends={count}"] if (count := os.getenv(FRONT_ENDS_VARIABLE)) else []),
                *map(str, flags),
            ],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(env or {})},
            cwd=cwd,
        )
        self.log = ""
        self._ended = False
        self._grew = threading.Condition()
        self._clients = []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for client in self._clients:
            client.close()
        try:
            self.stop()
        finally:
            self.process.kill()
            print(self.log)  # pytest shows it if the test failed

    def ready(self):
        """Wait until every model has loaded or failed to."""
        self.wait_for_log(r"^  (gRPC|HTTP)  ")
        return self

    @property
    def address(self):
        return self.wait_for_log(r"listening for gRPC on (\S+)")[1]

    @property
    def http_address(self):
        return self.wait_for_log(r"listening for HTTP on (\S+)")[1]

    @property
    def metrics_address(self):
        return self.wait_for_log(r"listening for metrics on (\S+)")[1]

    def client(self, **options):
        self._clients.append(triton.InferenceServerClient(self.address, **options))
        return self._clients[-1]

    def workers(self):
        """A child that is ending has no label, and may be an idle fork server. It is awaited."""
        labels = {}

        def all_have_labels():
            nonlocal labels
            labels = {c: label_of(c) for c in psutil.Process(self.process.pid).children()}
            return all(labels.values())

        eventually(all_have_labels, "a child that has ended to be reaped")
        return [c for c, label in labels.items() if not re.fullmatch(_NO_WORKER, label)]

    def fork_servers(self):
        return list(filter(_is_fork_server, psutil.Process(self.process.pid).children()))

    def front_ends(self):
        """Those that have a process of their own, which a lone one has not."""
        return list(filter(_is_front_end, psutil.Process(self.process.pid).children()))

    def json_helpers(self):
        """The processes for large JSON, of which each front end starts one on first use."""
        children = psutil.Process(self.process.pid).children(recursive=True)
        return [child for child in children if label_of(child).endswith("offload")]

    def wait_for_log(self, pattern, count=1):
        """The `count`th match of the pattern, once the log has it."""

        def matches():
            return list(re.finditer(pattern, self.log, re.MULTILINE))

        with self._grew:
            self._grew.wait_for(lambda: len(matches()) >= count or self._ended, PATIENCE)
            assert len(matches()) >= count, f"{pattern!r} is not in the log:\n{self.log}"
            return matches()[count - 1]

    def wait(self):
        """The exit status, once the server has ended and its log is whole."""
        status = self.process.wait(PATIENCE)
        self._reader.join(PATIENCE)
        return status

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.wait()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                with self._grew:
                    self.log += line.decode(errors="replace")
                    self._grew.notify_all()
        with self._grew:
            self._ended = True
            self._grew.notify_all()
