"""A stateful model that reports what it sees, and a client's side of one sequence."""

import itertools
import json

import numpy as np

from tests.support.clients import infer_later
from tests.support.gates import unique, wait_for_line
from tests.support.metrics import enqueue
from tests.support.models import inp, out

# Sums X over each sequence. A request's id may say "fail", "die", or "hold" until a file exists.
SUMMER = """
def say(text):
    sys.stdout.write(text + "\\n")


def plain(tensor):
    array = tensor.as_numpy()
    return np.char.decode(array.astype(bytes)).tolist() if array.dtype == object else array.tolist()


class TritonPythonModel:
    def initialize(self, args):
        self.name, self.sums = args["model_name"], {}

    def execute(self, requests):
        batch = [{t.name(): plain(t) for t in request.inputs()} for request in requests]
        return [self.answer(request, slot, batch) for slot, request in enumerate(requests)]

    def answer(self, request, slot, batch):
        order, key = request.request_id(), request.correlation_id()
        if order.startswith("hold"):
            say(f"{self.name} began {order}.")
            while not (HERE / order).exists() and not request.is_cancelled():
                time.sleep(0.005)
        if order == "die":
            os._exit(3)
        if order == "fail":
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("as told"))
        x = get(request, "X")
        self.sums[key] = x.item() + (0 if request.flags() & 1 else self.sums.get(key, 0))
        seen = {"sum": self.sums[key], "id": key, "flags": request.flags(), "slot": slot}
        seen |= {"batch": batch, "pid": os.getpid()}
        return reply(SEEN=np.full(x.shape, json.dumps(seen), object))

    def finalize(self):
        say(f"{self.name} finalized.")
"""
SUMMER_TENSORS = inp("X", "INT32", [1]) + out("SEEN", "BYTES", [1])
HOUR = 3_600_000_000

_ids = itertools.count(1000)


def sequence_batching(text="", idle=HOUR):
    return f"sequence_batching {{ max_sequence_idle_microseconds: {idle} {text} }}\n"


def control(kind, values):
    return (
        f'control_input {{ name: "{kind}" control {{ kind: CONTROL_SEQUENCE_{kind} {values} }} }}'
    )


def number(value):
    return {"X": np.array([[value]], np.int32)}


def seen(future):
    return json.loads(future.result()["SEEN"].item())


class Sequence:
    """Its first request has START, unless `start` says otherwise."""

    def __init__(self, server, model, sequence_id=None):
        self.id = sequence_id or next(_ids)
        self._server, self._model, self._client = server, model, server.client()
        self._is_new = True

    def send(self, value=0, **options):
        return infer_later(self._client, self._model, number(value), **self._options(**options))

    def enqueue(self, value=0, **options):
        return enqueue(self._server, self._model, number(value), **self._options(**options))

    def step(self, value=0, **options):
        """What the model saw."""
        return seen(self.send(value, **options))

    def end(self, value=0):
        return self.step(value, end=True)

    def hold(self, value=0, **options):
        """The future of a request that runs until `release`."""
        self._held = unique("hold")
        future = self.send(value, request_id=self._held, **options)
        wait_for_line(self._server, f"{self._model} began {self._held}.")
        return future

    def release(self):
        self._server.repository.touch(self._model, self._held)

    def _options(self, start=None, end=False, **options):
        start, self._is_new = self._is_new if start is None else start, False
        return {"sequence_id": self.id, "sequence_start": start, "sequence_end": end, **options}
