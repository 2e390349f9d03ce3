"""Hands a v2 request to a KServe model, and reads the `InferResponse` that it may give."""

import ast
import copy
import enum
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from inferlane.core.datatypes import BYTES
from inferlane.core.errors import LoadError
from inferlane.core.request import Parameter
from inferlane.worker.runtimes.base import Config
from inferlane.worker.runtimes.hosted import script
from inferlane.worker.runtimes.hosted.exchange import Exchange
from inferlane.worker.runtimes.kserve import v1

_PAYLOAD = "inferlane.kserve_payload"
_KEYS = ("name", "shape", "datatype", "data")
_V2_NAMES = {
    *("InferRequest", "InferResponse", "InferOutput", "get_predict_input", "get_predict_response"),
    *("as_numpy", "as_dataframe", "get_input_by_name", "inputs[]"),
}


def payload_type(
    model: Any, own_classes: Iterable[type], config: Config
) -> Callable[[Exchange, str], Any]:
    """What makes the model's payload from a v2 request and the model's name.

    Unless the config chooses, the payload reads both as a dict and as an `InferRequest`. That
    leaves `isinstance(payload, dict)`, which must be false for a model with a branch for each
    protocol, and true for one that only guards its v1 code. The test itself looks the same in
    both, so it is false if the model's class uses a name from v2.
    """
    choice = script.setting(config, _PAYLOAD)
    if choice not in ("", "dict", "InferRequest"):
        raise LoadError(f"{_PAYLOAD} must be dict or InferRequest, got '{choice}'")
    if choice != "dict" and hasattr(sys.modules.get("kserve"), "InferRequest"):
        from inferlane.worker.runtimes.kserve.payloads import DictPayload, RequestPayload

        names = {name for kind in own_classes for name in _names_in(kind)}
        protocol = getattr(getattr(model, "predictor_config", None), "protocol", "")
        knows_v2 = "v2" in str(protocol) or names & _V2_NAMES
        if not choice and "type()" not in names:  # a test of the exact type fails on a subclass
            return RequestPayload if knows_v2 else DictPayload
        if choice or knows_v2:
            return lambda exchange, name: copy.copy(RequestPayload(exchange, name))  # a plain one
    return lambda exchange, name: v1.payload(exchange)


def _names_in(kind: type) -> Iterator[str]:
    """The names in a class's code, and marks for `argument.inputs[...]` and `type(argument) is`."""
    try:
        # Inside a block, it parses whether or not the class is indented.
        tree = ast.parse("if True:\n" + textwrap.indent(inspect.getsource(kind), " "))
    except (OSError, SyntaxError, TypeError):
        return
    arguments = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)} - {"self"}
    for node in ast.walk(tree):
        match node:
            case ast.Name(name) | ast.Attribute(_, name) | ast.Constant(str(name)):
                yield name
            case ast.Subscript(ast.Attribute(ast.Name(name), "inputs")) if name in arguments:
                yield "inputs[]"
            case ast.Compare(left) if any(f"type({a})" in ast.unparse(left) for a in arguments):
                yield "type()"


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
        # The protocol has only scalar parameters, so the others are left out.
        scalar = value.value if isinstance(value, enum.Enum) else value
        if isinstance(scalar, Parameter | np.bool_ | np.integer | np.floating):
            exchange.reply_parameters[str(key)] = scalar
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
