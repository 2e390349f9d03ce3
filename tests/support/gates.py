"""Models that report what they run and wait when told to, so that tests can order events."""

import itertools
import re

import psutil
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.clients import floats, infer_later, to_arrays
from tests.support.models import DECOUPLED, X_TO_Y, out

# Adds one. A request whose id starts with "hold" waits for a file of that name.
GATE = """
def say(text):
    sys.stdout.write(text + "\\n")


class TritonPythonModel:
    def initialize(self, args):
        self.name = args["model_name"]

    def execute(self, requests):
        batch = " ".join(request.request_id() for request in requests)
        say(f"{self.name} began {batch}.")
        for request in requests:
            self.wait(request)
        extras = {"BATCH": np.array([batch], object), "PID": np.array([os.getpid()])}
        return [reply(Y=get(request, "X") + 1, **extras) for request in requests]

    def wait(self, request):
        name, told = request.request_id(), False
        while name.startswith("hold") and not (HERE / name).exists():
            if request.is_cancelled() and not told:
                told = True
                say(f"{self.name} saw {name} cancelled.")
            time.sleep(0.005)

    def finalize(self):
        say(f"{self.name} finalized.")
"""
GATE_OUTPUTS = out("BATCH", "BYTES") + out("PID", "INT64")
GATE_CONFIG = X_TO_Y + GATE_OUTPUTS

_PING = """
class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            request.get_response_sender().send(reply(Y=get(request, "X")), FINAL)
"""

ONE = {"X": floats(1)}

_numbers = itertools.count()


def unique(prefix):
    return f"{prefix}-{next(_numbers)}"


def add_ping(repository):
    repository.add("ping", _PING, X_TO_Y + DECOUPLED)


def wait_until_accepted(stream):
    """A stream's requests are accepted in order, and a decoupled answer overtakes the others."""
    stream.send("ping", ONE)
    assert stream.receive().get_response().model_name == "ping"


def wait_for_line(server, line, count=1):
    server.wait_for_log(re.escape(line), count)


class Held:
    """A request that occupies an instance of a GATE model until it is released."""

    def __init__(self, server, repository, model, arrays=ONE):
        self.id = unique("hold")
        self._repository, self._model = repository, model
        self.future = infer_later(server.client(), model, arrays, request_id=self.id)
        wait_for_line(server, f"{model} began {self.id}.")

    def release(self):
        self._repository.touch(self._model, self.id)
        return self.future.result()


def batch_of(outputs):
    return outputs["BATCH"][0].decode().split()


def receive_arrays(stream, count):
    return [to_arrays(stream.receive()) for _ in range(count)]


def failure(call, *arguments, **options):
    """The status name, which an error on a stream lacks, and the message."""
    with pytest.raises(InferenceServerException) as caught:
        call(*arguments, **options)
    return (caught.value.status() or "").removeprefix("StatusCode."), caught.value.message()


def is_gone(process):
    """An orphan stays a zombie where nothing reaps it, as in many containers."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
