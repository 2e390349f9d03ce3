"""Checks a request against a model's signature."""

import math
from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

from inferlane.core import strings
from inferlane.core.datatypes import BYTES, STORAGE
from inferlane.core.errors import InferenceError, invalid
from inferlane.core.request import Request, Tensor
from inferlane.core.spec import ModelSpec, Shape, TensorSpec, fits, show, translate

Signature: TypeAlias = tuple[tuple[str, str, Shape], ...]

_MAX_REMEMBERED = 256
MAX_ELEMENTS = (1 << 63) - 1
# The worker checks longer BYTES tensors as it reads them, so that they cannot stall this loop.
_MAX_STRINGS_CHECKED_HERE = 1024


class Accepted(NamedTuple):
    """What follows from the names, types and shapes of a request's inputs."""

    rows: int
    batch_key: Hashable
    sizes: tuple[int, ...]  # in bytes; for BYTES, in elements
    shapes: tuple[Shape, ...] | None  # as the model sees them, if that differs


class InputChecker:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._all_outputs = tuple(spec.outputs)
        self._remembered: dict[Signature, Accepted] = {}

    def accept(self, request: Request) -> Accepted:
        """Raise InferenceError, or put the request in the form that the model sees."""
        inputs = request.inputs
        signature = tuple([(tensor.name, tensor.datatype, tensor.shape) for tensor in inputs])
        accepted = self._remembered.get(signature)
        if accepted is None:
            accepted = self._check(signature, request)
            if len(self._remembered) >= _MAX_REMEMBERED:
                self._remembered.clear()
            self._remembered[signature] = accepted
        for tensor, size in zip(inputs, accepted.sizes, strict=True):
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
        if request.outputs != self._all_outputs:
            request.outputs = self._check_outputs(request.outputs) or self._all_outputs
        return accepted

    def _check(self, signature: Signature, request: Request) -> Accepted:
        spec = self._spec
        self._check_names([name for name, _, _ in signature], request)
        rows = self._check_rows(signature, request)
        sizes, shapes, key = [], [], []
        for name, datatype, shape in signature:
            declared = spec.inputs[name]
            if datatype != declared.datatype:
                raise _refusal(
                    request,
                    f"inference input '{name}' data-type is '{datatype}', but model "
                    f"'{spec.name}' expects '{declared.datatype}'",
                )
            self._check_shape(declared, shape, request)
            sizes.append(
                math.prod(shape) * (1 if datatype == BYTES else STORAGE[datatype].itemsize)
            )
            split = 1 if spec.max_batch_size else 0
            if declared.reshape is not None:
                shape = shape[:split] + translate(shape[split:], declared.dims, declared.reshape)
            shapes.append(shape)
            key.append((name, None if declared.ragged else shape[split:]))
        reshaped = any(spec.inputs[name].reshape is not None for name, _, _ in signature)
        return Accepted(rows, frozenset(key), tuple(sizes), tuple(shapes) if reshaped else None)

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

    def _check_rows(self, signature: Signature, request: Request) -> int:
        spec = self._spec
        if not spec.max_batch_size or not signature:
            return 1
        first, _, first_shape = signature[0]
        for name, _, shape in signature:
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
        if not fits(shape, expected):
            note = ""
            if spec.max_batch_size and len(shape) == len(declared.dims):
                note = " The first dimension is the batch, because max_batch_size is above 0."
        elif any(size < 0 for size in shape):
            note = " A dimension cannot be negative."
        elif math.prod(size or 1 for size in shape) > MAX_ELEMENTS // 8:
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
            if name not in self._spec.outputs:
                raise invalid(
                    f"unexpected inference output '{name}' for model '{self._spec.name}'. "
                    f"Its outputs are {_names(list(self._all_outputs))}"
                )
        return tuple(dict.fromkeys(names))


def _refusal(request: Request, text: str) -> InferenceError:
    return invalid(f"[request id: {request.id[:200] or '<id_unknown>'}] {text}")


def _names(names: list[str]) -> str:
    return "[" + ",".join(f"'{name}'" for name in names) + "]"
