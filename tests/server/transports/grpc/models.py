"""Models that show what the protocol delivers. They run on real Triton too."""

import numpy as np

from tests.support import wire
from tests.support.clients import floats
from tests.support.models import DECOUPLED, X_TO_Y, inp, out

DATATYPES = [
    "BOOL",
    *(f"{sign}INT{bits}" for sign in ("U", "") for bits in (8, 16, 32, 64)),
    *("FP16", "FP32", "FP64", "BYTES", "BF16"),
]
# The field of typed contents for each datatype that has one, and values at its limits.
TYPED = {
    "BOOL": ("bool_contents", [True, False]),
    "INT8": ("int_contents", [-128, 127]),
    "INT16": ("int_contents", [-(2**15), 2**15 - 1]),
    "INT32": ("int_contents", [-(2**31), 2**31 - 1]),
    "INT64": ("int64_contents", [-(2**63), 2**63 - 1]),
    "UINT8": ("uint_contents", [0, 255]),
    "UINT16": ("uint_contents", [0, 2**16 - 1]),
    "UINT32": ("uint_contents", [0, 2**32 - 1]),
    "UINT64": ("uint64_contents", [0, 2**64 - 1]),
    "FP32": ("fp32_contents", [-0.5, np.inf]),
    "FP64": ("fp64_contents", [0.1, 1e300]),
    "BYTES": ("bytes_contents", [b"", b"\xff\0"]),
}
# The status that each code of a TritonError becomes.
ERROR_CODES = {
    **{name: name for name in ("UNKNOWN", "INTERNAL", "NOT_FOUND", "UNAVAILABLE")},
    **{name: name for name in ("ALREADY_EXISTS", "CANCELLED")},
    "INVALID_ARG": "INVALID_ARGUMENT",
    "UNSUPPORTED": "UNIMPLEMENTED",
}
OPTIONAL = "optional: true"

_ECHO = """
def renamed(tensor):
    name = "OUT_" + tensor.name()
    if tensor.name() == "BF16":
        return pb_utils.Tensor.from_dlpack(name, tensor.to_dlpack())
    return pb_utils.Tensor(name, tensor.as_numpy())

class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse(list(map(renamed, r.inputs()))) for r in requests]
"""

_REPORTER = """
class TritonPythonModel:
    def initialize(self, args):
        self.args = args

    def execute(self, requests):
        return [self.answer(request, len(requests)) for request in requests]

    def answer(self, request, batch):
        seen = {
            "shapes": {t.name(): list(t.as_numpy().shape) for t in request.inputs()},
            "id": request.request_id(),
            "parameters": json.loads(request.parameters()),
            "outputs": sorted(request.requested_output_names()),
            "correlation_id": request.correlation_id(),
            "flags": request.flags(),
            "timeout": request.timeout(),
            "version": self.args["model_version"],
            "batch": batch,
        }
        if "args" in seen["parameters"]:
            seen["args"] = self.args
        a = get(request, "A")
        shape = a.shape[:1] if json.loads(self.args["model_config"])["max_batch_size"] else ()
        text = np.full((*shape, 1), json.dumps(seen, sort_keys=True), object)
        return reply(SUM=a + get(request, "B"), SEEN=text)
"""

# `script` is a request parameter: the body of the model's answer to that request.
_PUPPET = """
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        sender = request.get_response_sender()
        names = dict(globals(), request=request, send=sender.send, X=get(request, "X"))
        names["error"] = lambda text, code="INTERNAL": pb_utils.InferenceResponse(
            error=pb_utils.TritonError(text, getattr(pb_utils.TritonError, code))
        )
        exec(json.loads(request.parameters())["script"], names)
        return names.get("result")
"""

X = {"X": floats(1, 2)}
EMPTY_FINAL = {"triton_enable_empty_final_response": True}
A_AND_B = {"A": floats(1, 2), "B": floats(10, 20)}


def add_echo(repository):
    """Each input is optional and named after its datatype, and comes back as OUT_<name>."""
    config = "".join(
        inp(name, name, (-1, -1), OPTIONAL) + out(f"OUT_{name}", name, (-1, -1))
        for name in DATATYPES
    )
    repository.add("echo", _ECHO, config)


def add_reporter(repository, name="reporter", config="", optional=True, **options):
    """Gives SUM = A + B, and in SEEN what it saw of the request."""
    tensors = inp("A", dims=(2,)) + inp("B", dims=(2,))
    tensors += inp("C", dims=(2,), extra=OPTIONAL) if optional else ""
    tensors += out("SUM", dims=(2,)) + out("SEEN", "BYTES", (1,))
    return repository.add(name, _REPORTER, config + tensors, **options)


def add_puppet(repository, name="puppet", config=X_TO_Y):
    repository.add(name, _PUPPET, config)


def add_streamer(repository):
    add_puppet(repository, "streamer", X_TO_Y + DECOUPLED)


def rows(count):
    return {name: np.tile(array, (count, 1)) for name, array in A_AND_B.items()}


def returning(expression, model="puppet", inputs=X, parameters=None, **fields):
    """A request that a puppet answers with the value of the expression."""
    return running(f"result = [{expression}]", model, inputs, parameters, **fields)


def running(script, model="streamer", inputs=X, parameters=None, **fields):
    return wire.request(
        model, inputs, parameters={"script": script, **(parameters or {})}, **fields
    )
