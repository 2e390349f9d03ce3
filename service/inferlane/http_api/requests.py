"""Reads the body of `infer`: JSON, JSON followed by binary tensors, or one raw tensor."""

import functools
import math
import re
from typing import Any, NamedTuple

from inferlane.api import parameters as request_parameters
from inferlane.api.inference import Extras, check_counts
from inferlane.core import elements, strings
from inferlane.core.datatypes import BF16, BYTES, STORAGE
from inferlane.core.documents import overflowed, shown
from inferlane.core.errors import InferenceError, invalid
from inferlane.core.request import Request, Tensor, part_of
from inferlane.core.spec import ModelSpec, Shape, show
from inferlane.http_api import fields

BINARY_ONLY = ("FP16", BF16)
_ALL_BINARY = "binary_data_output"
# Before binary tensors, a client sends the same JSON again and again, but for its id.
_MAX_REMEMBERED_BYTES = 2048
_LEADING_ID = re.compile(rb'\{"id":"([\w .:-]*)",')


class Wishes(NamedTuple):
    """How the client wants its outputs."""

    binary: dict[str, bool]  # where an output says
    all_binary: bool
    extras: Extras | None


class _Layout(NamedTuple):
    """What a request's JSON says."""

    template: Request
    sizes: tuple[int, ...]  # of each input's binary data
    wishes: Wishes


def read(body: bytes, json_size: int, model: str) -> tuple[Request, Wishes]:
    """Raises InferenceError, like `read_raw`."""
    layout = request_id = None
    if json_size < len(body) and json_size <= _MAX_REMEMBERED_BYTES:
        head = body[:json_size]
        if found := _LEADING_ID.match(head):
            request_id, head = found[1].decode(), b"{" + head[found.end() :]
        layout = _remembered(head, model)
    if layout is None:
        layout, request_id = _layout(body[:json_size], model), None
    like, position, inputs = layout.template, json_size, []
    for tensor, size in zip(like.inputs, layout.sizes, strict=True):
        if size > len(body) - position:
            raise invalid(
                f"unexpected size for input '{tensor.name}', expecting {size} bytes for model "
                f"'{model}', but only {len(body) - position} more follow the JSON"
            )
        data = part_of(body, position, position := position + size) if size else tensor.data
        inputs.append(Tensor(tensor.name, tensor.datatype, tensor.shape, data))
    if position < len(body):
        raise invalid(
            f"unexpected additional input data for model '{model}': no binary_data_size accounts "
            f"for the last {len(body) - position} bytes"
        )
    request = Request(
        inputs,
        like.outputs,
        request_id or like.id,
        dict(like.parameters),
        like.correlation_id,
        like.flags,
        like.timeout_us,
        like.priority,
    )
    return request, layout.wishes


@functools.lru_cache(maxsize=1024)
def _remembered(head: bytes, model: str) -> _Layout | None:
    """None leaves a mistake to be named from the JSON as it came."""
    try:
        return None if b'"id"' in head else _layout(head, model)
    except InferenceError:
        return None


def _layout(head: bytes, model: str) -> _Layout:
    document = fields.document(head)
    request = Request([], id=fields.optional(document, "id", str, "the request"))
    inputs = fields.required(document, "inputs", list, "the request")
    outputs = fields.optional(document, "outputs", list, "the request")
    parameters = fields.optional(document, "parameters", dict, "the request")
    check_counts(inputs=inputs, outputs=outputs, parameters=parameters)
    extras, sizes = Extras(), []
    for entry in inputs:
        tensor, size = _input(fields.checked(entry, dict, "each of 'inputs'"), extras, model)
        request.inputs.append(tensor)
        sizes.append(size)
    names, binary = [], {}
    for entry in outputs:
        fields.checked(entry, dict, "each of 'outputs'")
        names.append(name := fields.required(entry, "name", str, "an output"))
        if given := fields.optional(entry, "parameters", dict, f"output '{name}'"):
            extras.read_output(name, given)
            if "binary_data" in given:
                binary[name] = fields.required(given, "binary_data", bool, f"output '{name}'")
    request.outputs = tuple(names)
    for key, value in parameters.items():
        if key != _ALL_BINARY:
            apply_parameter(request, key, value)
    all_binary = fields.optional(parameters, _ALL_BINARY, bool, "the parameters")
    return _Layout(request, tuple(sizes), Wishes(binary, all_binary, extras or None))


def read_raw(body: bytes, spec: ModelSpec) -> tuple[Request, Wishes]:
    candidates = [i for i in spec.inputs.values() if not i.optional] or list(spec.inputs.values())
    if len(candidates) != 1:
        raise invalid(
            "Raw request must only have 1 input (found 1) to be deduced but got "
            f"{len(spec.inputs)} inputs in '{spec.name}' model configuration"
        )
    name, datatype, dims = candidates[0].name, candidates[0].datatype, candidates[0].dims
    if dims.count(-1) > 1:
        raise invalid(
            f"The shape of the raw input '{name}' can not be deduced because there are more than "
            "one variable-sized dimension"
        )
    if datatype == BYTES:
        if dims not in ((1,), (-1,)):
            raise invalid(
                f"For BYTE datatype raw input '{name}', the model must have input shape [1]"
            )
        dims, body = (1,), strings.pack([body])
    elif -1 in dims:
        free = len(body) // (-math.prod(dims) * STORAGE[datatype].itemsize or 1)
        dims = tuple(free if size == -1 else size for size in dims)
    shape = (1, *dims) if spec.max_batch_size else dims
    return Request([Tensor(name, datatype, shape, body)]), Wishes({}, True, None)


def apply_parameter(request: Request, key: str, value: object) -> None:
    if overflowed(value):
        raise invalid(f"parameter '{key}' is outside the range of a 64-bit float")
    request_parameters.apply(request, key, value)


def _input(entry: dict[str, Any], extras: Extras, model: str) -> tuple[Tensor, int]:
    """The tensor, and how many of the binary bytes are its data."""
    name = fields.required(entry, "name", str, "an input")
    where = f"input '{name}'"
    datatype = fields.required(entry, "datatype", str, where)
    tensor = Tensor(name, datatype, _shape(entry, where), b"")
    parameters = fields.optional(entry, "parameters", dict, where)
    is_shared = extras.read_input(name, parameters)
    is_binary, is_json = "binary_data_size" in parameters, entry.get("data") is not None
    if is_shared + is_binary + is_json != 1:
        raise invalid(
            f"{where} must set only one of 'data', the parameter 'binary_data_size' and the "
            f"parameter 'shared_memory_region', got {is_shared + is_binary + is_json or 'none'}"
        )
    if is_binary:
        if (size := fields.required(parameters, "binary_data_size", int, where)) < 0:
            raise invalid(f"'binary_data_size' of {where} cannot be negative, got {shown(size)}")
        return tensor, size
    if is_json and datatype in STORAGE:  # the model's checks name an unknown one
        tensor.data = _data(tensor, fields.required(entry, "data", list, where), model)
    return tensor, 0


def _shape(entry: dict[str, Any], where: str) -> Shape:
    shape = fields.required(entry, "shape", list, where)
    if len(shape) > elements.MAX_RANK:
        raise invalid(f"the shape of {where} has more than {elements.MAX_RANK} dimensions")
    for size in shape:
        if type(size) is not int or not 0 <= size < 1 << 63:
            raise invalid(f"the shape of {where} must hold integers >= 0, got {shown(size)}")
    return tuple(shape)


def _data(tensor: Tensor, data: list[Any], model: str) -> bytes:
    name, datatype = tensor.name, tensor.datatype
    if datatype in BINARY_ONLY:
        raise invalid(
            f"receiving {datatype} data via JSON is not supported. Please use the binary data "
            f"format for input {name}"
        )
    try:
        flat, _ = elements.flatten(data)
        count = math.prod(tensor.shape)
        if len(flat) == count:
            return elements.pack(datatype, flat)
    except ValueError as cause:
        raise invalid(
            f"Unable to parse 'data' of {datatype} input '{name}' for model '{model}': {cause}"
        ) from None
    if datatype == BYTES:
        raise invalid(strings.count_mismatch(name, count, f"got {len(flat)}"))
    raise invalid(
        f"Unable to parse 'data': Shape does not match true shape of 'data' field: input '{name}' "
        f"for model '{model}' has the shape {show(tensor.shape)}, so expected {count} elements, "
        f"got {len(flat)}"
    )
