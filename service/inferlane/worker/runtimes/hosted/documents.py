"""Converts between a hosted model's JSON and tensors, one tensor for each key."""

import base64
import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferlane.core import datatypes, elements
from inferlane.core.arrays import HostArray
from inferlane.core.datatypes import BF16, BYTES, STORAGE
from inferlane.core.documents import parse
from inferlane.core.spec import Shape, fits

JSON_TYPE = "application/json"


class Field(NamedTuple):
    """The declared type and shape of one JSON key."""

    datatype: str
    dims: Shape  # empty for a scalar
    optional: bool = False
    holds_json: bool = False
    is_binary: bool = False
    is_loose: bool = False  # it has several types, so the tensor decides

    def as_config(self, name: str, *, is_input: bool) -> dict[str, Any]:
        data_type = datatypes.to_config_name(self.datatype)
        declared = {"name": name, "data_type": data_type, "dims": list(self.dims or (1,))}
        return {**declared, "optional": self.optional} if is_input else declared


def declared_fields(tensors: list[dict[str, Any]]) -> dict[str, Field]:
    return {
        tensor["name"]: Field(
            datatypes.from_config_name(tensor["data_type"]),
            () if tensor["dims"] == [1] else tuple(tensor["dims"]),
        )
        for tensor in tensors
    }


def to_value(array: HostArray, field: Field | None, *, as_list: bool, as_array: bool) -> Any:
    values = datatypes.widen_bf16(array.datatype, array.values)
    field = None if field and field.is_loose else field
    is_scalar = (not field.dims and values.size == 1) if field else values.shape in ((), (1,))
    if is_scalar and not as_list:
        values = values.reshape(())
    if array.datatype != BYTES:
        return values if as_array and values.ndim else values.tolist()
    if field and field.is_binary:
        return values.tolist()
    read = np.empty(values.size, object)
    for index, element in enumerate(values.flat):
        read[index] = parse(element) if field and field.holds_json else _text(element)
    return read.reshape(values.shape).tolist()


def to_array(value: Any, field: Field | None) -> HostArray | None:
    """The value as a tensor, or None if it is ragged or mixed and must be sent as JSON."""
    values = _regular(value)
    if values is None:
        return None
    if values.dtype.kind in "USO" or (field and field.datatype == BYTES and not values.size):
        datatype, values = BYTES, values.astype(object)
    elif (datatype := datatypes.from_dtype(values.dtype) or "") not in STORAGE:
        return None
    if field and datatype != BYTES and field.datatype not in (BYTES, BF16):
        wanted = STORAGE[field.datatype]
        with np.errstate(invalid="ignore"):
            cast = values.astype(wanted, copy=False)
        if wanted.kind == "f" or np.array_equal(cast, values):
            datatype, values = field.datatype, cast
    if field and not fits(values.shape, dims := field.dims or (1,)) and dims.count(-1) <= 1:
        fixed = abs(math.prod(dims))
        if values.size == fixed or (-1 in dims and values.size % fixed == 0):
            values = values.reshape(dims)
    return HostArray(datatype, np.ascontiguousarray(values))  # which makes a scalar's shape [1]


def one_element(data: bytes) -> HostArray:
    return HostArray(BYTES, np.array([data], object))


def members(value: Any) -> Mapping[str, Any] | None:
    if hasattr(value, "model_dump") or dataclasses.is_dataclass(value):
        value = plain(value)
    return {str(key): item for key, item in value.items()} if isinstance(value, Mapping) else None


def plain(value: Any) -> Any:
    """Converts an object that `json` cannot encode into one that it can."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, bytes):
        text = _text(value)
        return text if isinstance(text, str) else base64.b64encode(value).decode()
    try:
        from fastapi.encoders import jsonable_encoder

        return jsonable_encoder(value)
    except (ImportError, ValueError):
        raise TypeError(f"JSON cannot hold a {type(value).__name__}") from None


_COMPACT: dict[str, Any] = {"separators": (",", ":"), "ensure_ascii": False, "default": plain}
_encode = json.JSONEncoder(allow_nan=False, **_COMPACT).encode


def dumps(value: Any) -> bytes:
    try:
        text = _encode(value)
    except ValueError:  # JSON has no NaN or infinity, so they become null, as under KServe
        text = _encode(json.loads(json.dumps(value, **_COMPACT), parse_constant=lambda _: None))
    return text.encode(errors="backslashreplace")


def as_chunk(item: Any) -> bytes:
    """An item of a stream: text and bytes as they are, and anything else as a line of JSON."""
    if isinstance(item, str):
        return item.encode()
    return item if isinstance(item, bytes) else dumps(item) + b"\n"


def is_list_of_one(value: Any) -> bool:
    """Such a list has shape [1], like a scalar, so its tensor needs the `list` parameter."""
    shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
    return tuple(shape) == (1,)


def _text(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _regular(value: Any) -> NDArray[Any] | None:
    if hasattr(value, "__torch_function__"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind != "O":
            return np.asarray(value)
        value = value.tolist()
    try:
        flat, shape = elements.flatten(list(value) if isinstance(value, list | tuple) else [value])
        kinds = set(map(type, flat))
        if shape is None:
            return None
        if kinds and all(issubclass(kind, str | bytes) for kind in kinds):
            return np.array(flat, object).reshape(shape)
        if kinds <= {int, float} or kinds == {bool}:
            dtype = np.int64 if kinds == {int} else np.bool_ if kinds == {bool} else np.float64
            return np.array(flat, dtype).reshape(shape)
        if all(hasattr(kind, "tolist") for kind in kinds):
            parts = [part for item in flat if (part := _regular(item)) is not None]
            if len(parts) == len(flat):
                return np.stack(parts).reshape(shape + parts[0].shape)
    except (ValueError, OverflowError):
        pass
    return None
