"""Turns a call's arguments into tensors, checked against the model's metadata."""

import json
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from inferlane_client._arrays import BF16, BYTES, DTYPES, Array, datatype_of, to_tensor
from inferlane_client._errors import InvalidRequest
from inferlane_client._messages import (
    JSON_TYPE,
    ModelMetadata,
    Parameter,
    Shape,
    Tensor,
    TensorMetadata,
    is_hosted,
    tensor_parameter,
)


def is_torch(value: object) -> bool:
    """Does not import torch: a caller who has a torch tensor has already imported it."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def bind(model: ModelMetadata, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The values by name. None leaves an optional input out."""
    names = [tensor.name for tensor in model.inputs]
    if len(args) > len(names):
        raise InvalidRequest(f"model {model.name!r} has the inputs {names}, got {len(args)} values")
    values = dict(zip(names, args, strict=False))
    for name, value in kwargs.items():
        if name in values:
            raise InvalidRequest(f"model {model.name!r} got input {name!r} by position and by name")
        if name not in names and not is_hosted(model):
            raise InvalidRequest(f"model {model.name!r} has no input {name!r}; it has {names}")
        values[name] = value
    return {name: value for name, value in values.items() if value is not None}


def encode(model: ModelMetadata, values: Mapping[str, Any]) -> list[Tensor]:
    declared = {tensor.name: tensor for tensor in model.inputs}
    tensors = []
    for name, value in values.items():
        try:
            tensors.append(_encode(name, value, declared.get(name), is_hosted(model)))
        except (ValueError, TypeError, OverflowError) as error:
            raise InvalidRequest(f"input {name!r} of model {model.name!r}: {error}") from None
    return tensors


def hints(values: Mapping[str, Any]) -> dict[str, Parameter]:
    """Parameters that tell a hosted model a list of one from a scalar, and JSON from text."""
    parameters: dict[str, Parameter] = {}
    for name, value in values.items():
        if _is_document(value):
            parameters[tensor_parameter("content_type", name)] = JSON_TYPE
        elif isinstance(value, list | tuple) and len(value) == 1:
            parameters[tensor_parameter("list", name)] = True
    return parameters


def first_element(value: Any) -> Any:
    """The first thing in nested lists, whose type stands for all the others."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return value


def _is_document(value: Any) -> bool:
    return isinstance(first_element(value), dict)


def _encode(name: str, value: Any, declared: TensorMetadata | None, takes_any_type: bool) -> Tensor:
    wanted = declared.datatype if declared else None
    if is_torch(value):
        array, datatype = _from_torch(value)
    elif isinstance(value, str | bytes | bytearray | list | tuple | dict | int | float):
        array, datatype = _from_python(value, wanted)
        if declared and datatype == wanted:
            array = array.reshape(_padded(array.shape, declared.shape))
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        datatype = datatype_of(array)
        if (datatype, wanted) == ("FP32", BF16):  # the nearest that numpy has
            datatype = BF16
    else:
        raise TypeError(
            f"expected an array, a tensor, a string or a list, got {type(value).__name__}"
        )
    if datatype is None:
        raise TypeError(f"the protocol has no type for {array.dtype}")
    if datatype != wanted and not takes_any_type:
        advice = f"; convert it to {DTYPES[wanted].name}" if wanted in DTYPES else ""
        raise TypeError(f"expected {wanted}, got {datatype}{advice}")
    return to_tensor(name, datatype, array)


def _from_torch(tensor: Any) -> tuple[Array, str | None]:
    if tensor.dtype == sys.modules["torch"].bfloat16:
        return tensor.float().numpy(force=True), BF16
    array = tensor.numpy(force=True)
    return array, datatype_of(array)


def _from_python(value: Any, wanted: str | None) -> tuple[Array, str | None]:
    """Python's numbers have no width, so they take the model's if they fit in it."""
    if _is_document(value):
        value = json.dumps(value)
    value = bytes(value) if isinstance(value, bytearray) else value
    if isinstance(first_element(value), str | bytes):
        # As objects, since numpy's own strings drop trailing NULs and pad to the longest.
        return np.array(value, object), BYTES
    array = np.array(value)
    if array.dtype.kind in "SU":
        raise TypeError("expected numbers or strings, got both")
    kinds = "biuf" if wanted == BF16 else ""
    if wanted in DTYPES:
        kinds = {"b": "b", "f": "biuf"}.get(DTYPES[wanted].kind, "biu")
    if wanted and not array.size:
        return array, wanted
    if not wanted or array.dtype.kind not in kinds:
        return array, datatype_of(array)
    if wanted in DTYPES and DTYPES[wanted].kind in "iu":
        limits = np.iinfo(DTYPES[wanted])
        if int(array.min()) < limits.min or int(array.max()) > limits.max:
            raise OverflowError(f"{wanted} holds only {limits.min} to {limits.max}")
    return array, wanted


def _padded(shape: Shape, pattern: Shape) -> Shape:
    """Adds the axes of size 1 that the model has and a plain value lacks."""
    ones = (1,) * (len(pattern) - len(shape))
    return shape + ones if pattern[len(shape) :] == ones else ones + shape
