"""Checks a request against a model's signature."""

import math
from collections.abc import Hashable
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from inferlane.core import strings, tensor_parameters
from inferlane.core.datatypes import BYTES, STORAGE
from inferlane.core.errors import InferenceError, invalid
from inferlane.core.padding import LENGTH_AXIS, with_length
from inferlane.core.request import Request, Tensor
from inferlane.core.signature import METHOD
from inferlane.core.spec import ModelSpec, Shape, TensorSpec, fits, show, translate

_Inputs: TypeAlias = tuple[tuple[str, str, Shape], ...]  # names, datatypes and shapes

_described = attrgetter("name", "datatype", "shape")

_MAX_REMEMBERED = 256
_MAX_ELEMENTS = (1 << 63) - 1
_MAX_RANK = 32
# Empty lists cost no bytes to send, but each is made in the worker.
_MAX_EMPTY_LISTS = 1 << 20
# The worker checks longer BYTES tensors as it reads them, so that they cannot stall this loop.
_MAX_STRINGS_CHECKED_HERE = 1024


class Accepted(NamedTuple):
    """What follows from the names, types and shapes of a request's inputs."""

    rows: int
    batch_key: Hashable
    sizes: tuple[int, ...]  # in bytes; for BYTES, in elements
    shapes: tuple[Shape, ...] | None  # as the model sees them, if that differs
    length: int = 0  # if the model pads


class InputChecker:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._all_outputs = () if spec.signature.gives_any_output else tuple(spec.outputs)
        self._remembered: dict[_Inputs, Accepted] = {}

    def accept(self, request: Request) -> Accepted:
        """Raise InferenceError, or put the request in the form that the model sees."""
        if request.accepted:
            return tuple.__new__(Accepted, request.accepted)
        inputs, header = request.inputs, request.header
        if header.metadata and header.metadata[0][0] == METHOD:
            return Accepted(1, None, (), None)  # the model checks a call to its own route
        if header.parameters and self._spec.signature.reads_tensor_parameters:
            tensor_parameters.move_to_inputs(request)
        given = tuple(map(_described, inputs))
        accepted = self._remembered.get(given)
        if accepted is None:
            accepted = self._check(given, request)
            if len(self._remembered) >= _MAX_REMEMBERED:
                self._remembered.clear()
            self._remembered[given] = accepted
        for tensor, size in zip(inputs, accepted.sizes):  # noqa: B905 (a keyword costs time)
            if tensor.datatype == BYTES:
                self._check_strings(tensor, size, request)
            elif tensor.nbytes != size:
                raise _refusal(
                    request,
                    f"input byte size mismatch for input '{tensor.name}' for model "
                    f"'{self._spec.name}'. Expected {size}, got {tensor.nbytes}",
                )
        if accepted.shapes:
            for tensor, shape in zip(inputs, accepted.shapes, strict=True):
                tensor.shape = shape
        if (outputs := header.outputs) != self._all_outputs:
            request.amend(outputs=self._check_outputs(outputs) or self._all_outputs)
        return accepted

    def _check(self, given: _Inputs, request: Request) -> Accepted:
        spec = self._spec
        if spec.signature.takes_any_input:
            return self._check_undeclared(given)
        self._check_names([name for name, _, _ in given], request)
        rows = self._check_rows(given, request)
        sizes, shapes = [], []
        key: list[tuple[str, Shape | None]] = []
        padded = spec.padding.inputs if spec.padding else {}
        lengths: dict[int, str] = {}
        for name, datatype, shape in given:
            declared = spec.inputs[name]
            if datatype != declared.datatype:
                raise _refusal(
                    request,
                    f"inference input '{name}' data-type is '{datatype}', but model "
                    f"'{spec.name}' expects '{declared.datatype}'",
                )
            self._check_shape(declared, shape, request)
            sizes.append(_size(datatype, shape))
            split = 1 if spec.max_batch_size else 0
            if declared.reshape is not None:
                shape = shape[:split] + translate(shape[split:], declared.dims, declared.reshape)
            shapes.append(shape)
            if axes := padded.get(name):
                lengths |= {shape[axis]: name for axis in axes}
                key.append((name, with_length(shape, axes, -1)[split:]))
            else:
                key.append((name, None if declared.ragged else shape[split:]))
        if len(lengths) > 1:
            found = " and ".join(f"{length} in '{name}'" for length, name in lengths.items())
            raise _refusal(
                request,
                f"the inputs for model '{spec.name}' must have one length on the axes that its "
                f"parameter {LENGTH_AXIS} names, got {found}",
            )
        reshaped = any(spec.inputs[name].reshape is not None for name, _, _ in given)
        mixes_shapes = spec.signature.batches_whole_requests and not spec.max_batch_size
        batch_key = None if mixes_shapes else frozenset(key)
        seen = tuple(shapes) if reshaped else None
        return Accepted(rows, batch_key, tuple(sizes), seen, next(iter(lengths), 0))

    def _check_undeclared(self, given: _Inputs) -> Accepted:
        sizes: dict[str, int] = {}
        for name, datatype, shape in given:
            where = f"input '{name}' for model '{self._spec.name}'"
            if name in sizes:
                raise invalid(f"input '{name}' already exists in request")
            if datatype not in STORAGE:
                raise invalid(f"{where} has the unknown datatype '{datatype[:200]}'")
            most = _MAX_EMPTY_LISTS if 0 in shape else _MAX_ELEMENTS // 8
            is_sane = len(shape) <= _MAX_RANK and min(shape, default=0) >= 0
            if not is_sane or math.prod(size or 1 for size in shape) > most:
                raise invalid(
                    f"unexpected shape for {where}, {show(shape[:64])}. A shape has at most "
                    f"{_MAX_RANK} dimensions, none negative, and not too many elements"
                )
            sizes[name] = _size(datatype, shape)
        return Accepted(1, None, tuple(sizes.values()), None)

    def _check_names(self, names: list[str], request: Request) -> None:
        spec = self._spec
        seen: set[str] = set()
        for name in names:
            if name in seen:
                raise _refusal(request, f"input '{name}' already exists in request")
            seen.add(name)
        required = [name for name, tensor in spec.inputs.items() if not tensor.optional]
        missing = [name for name in required if name not in seen]
        unknown = next((name for name in names if name not in spec.inputs), None)
        unexpected = (
            f"unexpected inference input '{unknown}' for model '{spec.name}'. "
            f"Its inputs are {_names(list(spec.inputs))}"
        )
        if unknown is not None and len(required) <= len(names) <= len(spec.inputs):
            raise invalid(unexpected)
        if missing or unknown is not None:
            expected = f"{len(required)} inputs"
            if len(required) != len(spec.inputs):
                expected = f"number of inputs between {len(required)} and {len(spec.inputs)}"
            text = (
                f"expected {expected} but got {len(names)} inputs for model '{spec.name}'. "
                f"Got input(s) {_names(names[:100])}"
            )
            if missing:
                text += (
                    f", but missing required input(s) {_names(missing)}. "
                    "Please provide all required input(s)"
                )
            raise _refusal(request, f"{text}." if unknown is None else f"{text}; {unexpected}")

    def _check_rows(self, given: _Inputs, request: Request) -> int:
        spec = self._spec
        if not spec.max_batch_size or not given:
            return 1
        first, _, first_shape = given[0]
        for name, _, shape in given:
            if not shape:
                raise _refusal(
                    request,
                    f"input '{name}' has no shape but model requires batch dimension for "
                    f"'{spec.name}'. Expected {show(spec.full_shape(spec.inputs[name]))}, got []",
                )
            if shape[0] != first_shape[0]:
                raise _refusal(
                    request,
                    f"input '{name}' batch size does not match other inputs for '{spec.name}'. "
                    f"It has {shape[0]} rows, and '{first}' has {first_shape[0]}",
                )
        rows = first_shape[0]
        if not 1 <= rows <= spec.max_batch_size:
            bound = ">= 1" if rows < 1 else f"<= {spec.max_batch_size}"
            raise _refusal(
                request,
                f"inference request batch-size must be {bound} for '{spec.name}', got {rows}. "
                f"Expected {show(spec.full_shape(spec.inputs[first]))} for input '{first}' with "
                f"the batch dimension first, got {show(first_shape[:64])}",
            )
        return rows

    def _check_shape(self, declared: TensorSpec, shape: Shape, request: Request) -> None:
        spec = self._spec
        expected = spec.full_shape(declared)
        if not (fits(shape, expected) or spec.is_padded_scalar(declared, shape)):
            note = ""
            if spec.max_batch_size and len(shape) == len(declared.dims):
                note = " The first dimension is the batch, because max_batch_size is above 0."
        elif any(size < 0 for size in shape):
            note = " A dimension cannot be negative."
        elif math.prod(size or 1 for size in shape) > _MAX_ELEMENTS // 8:
            note = " It has too many elements."
        else:
            return
        raise _refusal(
            request,
            f"unexpected shape for input '{declared.name}' for model '{spec.name}'. "
            f"Expected {show(expected)}, got {show(shape[:64])}.{note}",
        )

    def _check_strings(self, tensor: Tensor, count: int, request: Request) -> None:
        try:
            if count <= _MAX_STRINGS_CHECKED_HERE and isinstance(tensor.data, bytes):
                strings.unpack(tensor.data, count)
            elif tensor.nbytes < count * strings.PREFIX_SIZE:
                raise ValueError(f"got only {tensor.nbytes} bytes")
        except ValueError as cause:
            raise _refusal(request, strings.count_mismatch(tensor.name, count, cause)) from None

    def _check_outputs(self, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if name not in self._spec.outputs and not self._spec.signature.gives_any_output:
                raise invalid(
                    f"unexpected inference output '{name}' for model '{self._spec.name}'. "
                    f"Its outputs are {_names(list(self._all_outputs))}"
                )
        return tuple(dict.fromkeys(names))


def _size(datatype: str, shape: Shape) -> int:
    return math.prod(shape) * (1 if datatype == BYTES else STORAGE[datatype].itemsize)


def _refusal(request: Request, text: str) -> InferenceError:
    return invalid(f"[request id: {request.header.id[:200] or '<id_unknown>'}] {text}")


def _names(names: list[str]) -> str:
    return "[" + ",".join(f"'{name}'" for name in names) + "]"
