"""What a scripted model runs on. It is copied beside the model; see `scripted.py`."""

import json
import pickle
import time
from pathlib import Path

import numpy as np

import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def get(holder, name):
    """The array of a request's input or of a response's output."""
    if isinstance(holder, pb_utils.InferenceRequest):
        return pb_utils.get_input_tensor_by_name(holder, name).as_numpy()
    return pb_utils.get_output_tensor_by_name(holder, name).as_numpy()


def reply(*values):
    return pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.array(values, np.float32))])


def call(model, parameters=None, *, x=(1,), **options):
    """A BLS request with the input X."""
    options.setdefault("inputs", [pb_utils.Tensor("X", np.asarray(x, np.float32))])
    options.setdefault("requested_output_names", [])
    return pb_utils.InferenceRequest(model_name=model, parameters=parameters, **options)


def summary(response):
    """(code, message) for an error; otherwise Y as a list, or None if there is no Y."""
    if response.has_error():
        return response.error().code(), response.error().message()
    return get(response, "Y").tolist() if response.output_tensors() else None


def raised(function, *arguments, **options):
    """'Type: text' of the exception that the call raises, or None."""
    try:
        function(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def until(condition):
    while not condition():
        time.sleep(0.005)


def wait_for(path):
    until(Path(path).exists)


def run(request):
    parameters = json.loads(request.parameters())
    names = dict(globals())
    exec(parameters["script"], names)
    return names["_main"](request)


def finish(request, result):
    """What `execute` returns for the script's result."""
    if "evaluate" not in json.loads(request.parameters()):
        return result
    value = np.array([pickle.dumps(result)], np.object_)
    return [pb_utils.InferenceResponse([pb_utils.Tensor("VALUE", value)])]
