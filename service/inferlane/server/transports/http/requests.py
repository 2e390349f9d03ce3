"""Reads the body of `infer`: JSON, JSON followed by binary tensors, or one raw tensor."""

import functools
import math
import re
from typing import Any, NamedTuple

from inferlane.core import elements, strings
from inferlane.core.datatypes import BF16, BYTES, STORAGE
from inferlane.core.documents import overflowed, shown
from inferlane.core.errors import InferenceError, invalid
from inferlane.core.request import Request, RequestHeader, Tensor, part_of
from inferlane.core.spec import ModelSpec, Shape, show
from inferlane.core.tensor_parameters import of_input
from inferlane.server.api import parameters as request_parameters
from inferlane.server.api.inference import Extensions, check_counts
from inferlane.server.transports.http import fields

BINARY_ONLY = ("FP16", BF16)
_ALL_BINARY = "binary_data_output"
# Before binary tensors, a client sends the same JSON again and again, but for its id.
_MAX_CACHED_BYTES = 2048
_LEADING_ID = re.compile(rb'\{"id":"([\w .:-]*)",')


class OutputFormat(NamedTuple):
    """How the client wants its outputs."""

    binary: dict[str, bool]  # for the outputs that set `binary_data`
    all_binary: bool
    extensions: Extensions | None


class _RequestLayout(NamedTuple):
    """What a request's JSON says."""

    header: RequestHeader
    inputs: list[Tensor]
    sizes: tuple[int, ...]  # of each input's binary data
    output_format: OutputFormat


def read(body: bytes, json_size: int, model: str) -> tuple[Request, OutputFormat]:
    """Raises InferenceError, like `read_raw`."""
    layout = request_id = None
    if json_size < len(body) and json_size <= _MAX_CACHED_BYTES:
        head = body[:json_size]
        if found := _LEADING_ID.match(head):
            request_id, head = found[1].decode(), b"{" + head[found.end() :]
        layout = _cached_layout(head, model)
    if layout is None:
        layout, request_id = read_layout(body[:json_size], model), None
    return fill(layout, body, json_size, model, request_id)


def fill(
    layout: _RequestLayout, body: bytes, json_size: int, model: str, request_id: str | None = None
) -> tuple[Request, OutputFormat]:
    """Gives the inputs their binary data."""
    position, inputs = json_size, []
    for tensor, size in zip(layout.inputs, layout.sizes, strict=True):
        if size > len(body) - position:
            raise invalid(
                f"unexpected size for input '{tensor.name}', expecting {size} bytes for model "
                f"'{model}', but only {len(body) - position} more follow the JSON"
            )
        data = part_of(body, position, position := position + size) if size else tensor.data
        inputs.append(
            Tensor(tensor.name, tensor.datatype, tensor.shape, data, False, tensor.parameters)
        )
    if position < len(body):
        raise invalid(
            f"unexpected additional input data for model '{model}': no binary_data_size accounts "
            f"for the last {len(body) - position} bytes"
        )
    header = RequestHeader(request_id, *layout.header[1:]) if request_id else layout.header
    return Request(inputs, header), layout.output_format


@functools.lru_cache(maxsize=1024)
def _cached_layout(head: bytes, model: str) -> _RequestLayout | None:
    """None on an error, so that the caller reports it from the JSON with its id still in."""
    try:
        return None if b'"id"' in head else read_layout(head, model)
    except InferenceError:
        return None


def read_layout(head: bytes, model: str) -> _RequestLayout:
    document = fields.document(head)
    request_id = fields.optional(document, "id", str, "the request")
    inputs = fields.required(document, "inputs", list, "the request")
    outputs = fields.optional(document, "outputs", list, "the request")
    parameters = fields.optional(document, "parameters", dict, "the request")
    check_counts(inputs=inputs, outputs=outputs, parameters=parameters)
    extensions, tensors, sizes = Extensions(), [], []
    for entry in inputs:
        tensor, size = _input(fields.checked(entry, dict, "each of 'inputs'"), extensions, model)
        tensors.append(tensor)
        sizes.append(size)
    names, binary = [], {}
    for entry in outputs:
        fields.checked(entry, dict, "each of 'outputs'")
        names.append(name := fields.required(entry, "name", str, "an output"))
        if given := fields.optional(entry, "parameters", dict, f"output '{name}'"):
            extensions.read_output(name, given)
            if "binary_data" in given:
                binary[name] = fields.required(given, "binary_data", bool, f"output '{name}'")
    all_binary = fields.optional(parameters, _ALL_BINARY, bool, "the parameters")
    parameters.pop(_ALL_BINARY, None)
    for key, value in parameters.items():
        check_parameter(key, value)
    header = request_parameters.header(request_id, tuple(names), parameters)
    return _RequestLayout(
        header, tensors, tuple(sizes), OutputFormat(binary, all_binary, extensions or None)
    )


def read_raw(body: bytes, spec: ModelSpec) -> tuple[Request, OutputFormat]:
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
    return Request([Tensor(name, datatype, shape, body)]), OutputFormat({}, True, None)


def check_parameter(key: str, value: object, *, is_plain: bool = False) -> None:
    if overflowed(value):
        raise invalid(f"parameter '{key}' is outside the range of a 64-bit float")
    (request_parameters.check_plain if is_plain else request_parameters.check)(key, value)


def _input(entry: dict[str, Any], extensions: Extensions, model: str) -> tuple[Tensor, int]:
    """The tensor, and how many of the binary bytes are its data."""
    name = fields.required(entry, "name", str, "an input")
    where = f"input '{name}'"
    datatype = fields.required(entry, "datatype", str, where)
    tensor = Tensor(name, datatype, _shape(entry, where), b"")
    is_shared = False
    if parameters := fields.optional(entry, "parameters", dict, where):
        tensor.parameters = of_input(parameters)
        is_shared = extensions.read_input(name, parameters)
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
