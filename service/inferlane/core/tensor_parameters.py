"""The parameters that say what a tensor's datatype and shape cannot."""

from collections.abc import Mapping
from typing import Any

from inferlane.core.request import Request, Tensor, TensorParameters
from inferlane.core.spec import ModelSpec

LIST = "list"  # shape [1] is a list of one, and not a scalar
CONTENT_TYPE = "content_type"  # what the BYTES hold, such as JSON
_KEYS = (LIST, CONTENT_TYPE)


def of_input(given: Mapping[str, Any]) -> TensorParameters:
    """Those of a client's parameters that travel with an input to the model."""
    return tuple([(key, given[key]) for key in _KEYS if isinstance(given.get(key), bool | str)])


def of_output(spec: ModelSpec, tensor: Tensor) -> TensorParameters:
    """Those that a client gets with an output. An ensemble's are only for its steps."""
    return () if spec.steps else tuple(pair for pair in tensor.parameters if pair[0] != LIST)


def flat_name(key: str, tensor: str) -> str:
    """inferlane_client and BLS callers keep them among a request's or response's parameters."""
    return f"inferlane.{key}.{tensor}"


def move_to_inputs(request: Request) -> None:
    """Takes the flat names out of the request's parameters. An input's own parameter wins."""
    given = request.header.parameters
    for tensor in request.inputs:
        for key in _KEYS:
            if (name := flat_name(key, tensor.name)) in given:
                tensor.parameters = ((key, given[name]), *tensor.parameters)
    prefixes = tuple(flat_name(key, "") for key in _KEYS)
    request.amend(parameters={k: v for k, v in given.items() if not k.startswith(prefixes)})
