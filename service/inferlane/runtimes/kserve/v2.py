"""For models that take KServe's `InferRequest` and give its `InferResponse`."""

import inspect
import re
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from inferlane.core import hosting
from inferlane.core.datatypes import BYTES
from inferlane.core.errors import LoadError
from inferlane.runtimes.base import Config
from inferlane.runtimes.hosted import documents, script
from inferlane.runtimes.hosted.exchange import Exchange

_KEYS = ("name", "shape", "datatype", "data")
_USES = re.compile(
    r"\bInfer(Request|Response|Output)\b|\bget_predict_(input|response)\b"
    r"|\.(as_numpy|as_dataframe|get_input_by_name)\(|(?<!self)\.inputs\["
)


def takes_tensors(model: Any, own_classes: Iterable[type], config: Config) -> bool:
    """KServe gives every model an `InferRequest` on v2, which one written for v1 cannot read."""
    choice = script.setting(config, hosting.PAYLOAD)
    if choice not in ("", "dict", "InferRequest"):
        raise LoadError(f"{hosting.PAYLOAD} must be dict or InferRequest, got '{choice}'")
    if choice or "kserve" not in sys.modules:
        return choice == "InferRequest"
    protocol = getattr(getattr(model, "predictor_config", None), "protocol", "")
    return "v2" in str(protocol) or any(_USES.search(_source(kind)) for kind in own_classes)


def request(exchange: Exchange, model_name: str) -> Any:
    kserve, header = sys.modules["kserve"], exchange.task.header
    is_grpc = "host" not in exchange.headers
    inputs = []
    for name, array in exchange.inputs.items():
        # As under KServe, strings are bytes on gRPC and text on HTTP.
        field = documents.Field(array.datatype, (-1,), is_binary=is_grpc)
        flat = array.reshaped((array.values.size,))
        data = documents.to_value(flat, field, as_list=True, as_array=False)
        own = dict(hosting.hints_of(header.parameters, name)) or None
        inputs.append(kserve.InferInput(name, list(array.shape), array.datatype, data, own))
    parameters = hosting.without_hints(header.parameters)
    return kserve.InferRequest(
        model_name, inputs, header.request_id or None, from_grpc=is_grpc, parameters=parameters
    )


def outputs(result: Any, exchange: Exchange) -> Any:
    """The arrays by name, if it is an `InferResponse` or the JSON of one. Otherwise itself."""
    if is_response(result):
        tensors, parameters = result.outputs, result.parameters
    elif _is_response_json(result):
        kind, parameters = sys.modules["kserve"].InferOutput, result.get("parameters")
        tensors = [kind(*(tensor[key] for key in _KEYS)) for tensor in result["outputs"]]
    else:
        return result
    for key, value in dict(parameters or {}).items():
        if isinstance(value, bool | int | float | str):
            exchange.reply_parameters[str(key)] = value
    return {tensor.name: _values(tensor) for tensor in tensors}


def is_response(result: Any) -> bool:
    return type(result).__name__ == "InferResponse"


def _is_response_json(result: Any) -> bool:
    tensors = result.get("outputs") if isinstance(result, dict) else None
    if not (tensors and isinstance(tensors, list) and "kserve" in sys.modules):
        return False
    return all(isinstance(tensor, dict) and tensor.keys() >= set(_KEYS) for tensor in tensors)


def _values(output: Any) -> Any:
    values = output.as_numpy()
    return np.asarray(values, object) if output.datatype == BYTES else values


def _source(kind: type) -> str:
    try:
        return inspect.getsource(kind)
    except (OSError, TypeError):
        return ""
