"""Checks a request to a hosted model, which takes any tensors unless its config lists them."""

import math

from inferlane.core import hosting
from inferlane.core.datatypes import BYTES, STORAGE
from inferlane.core.errors import invalid
from inferlane.core.request import Request
from inferlane.core.spec import ModelSpec, show
from inferlane.scheduling.inputs import MAX_ELEMENTS, Accepted, InputChecker, Signature

_MAX_RANK = 32
# Empty lists cost no bytes to send, but each is made in the worker.
_MAX_EMPTY_LISTS = 1 << 20
_WHOLE = Accepted(1, None, (), None)


class HostedInputChecker(InputChecker):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        if spec.gives_any_output:
            self._all_outputs = ()

    def accept(self, request: Request) -> Accepted:
        if request.headers and request.headers[0][0] == hosting.METHOD:
            return _WHOLE
        accepted = super().accept(request)
        return accepted if self._spec.max_batch_size else _WHOLE

    def _check(self, signature: Signature, request: Request) -> Accepted:
        if not self._spec.takes_any_input:
            return super()._check(signature, request)
        sizes: dict[str, int] = {}
        for name, datatype, shape in signature:
            where = f"input '{name}' for model '{self._spec.name}'"
            if name in sizes:
                raise invalid(f"input '{name}' already exists in request")
            if datatype not in STORAGE:
                raise invalid(f"{where} has the unknown datatype '{datatype[:200]}'")
            most = _MAX_EMPTY_LISTS if 0 in shape else MAX_ELEMENTS // 8
            is_sane = len(shape) <= _MAX_RANK and min(shape, default=0) >= 0
            if not is_sane or math.prod(size or 1 for size in shape) > most:
                raise invalid(
                    f"unexpected shape for {where}, {show(shape[:64])}. A shape has at most "
                    f"{_MAX_RANK} dimensions, none negative, and not too many elements"
                )
            sizes[name] = math.prod(shape) * (
                1 if datatype == BYTES else STORAGE[datatype].itemsize
            )
        return Accepted(1, None, tuple(sizes.values()), None)

    def _check_outputs(self, names: tuple[str, ...]) -> tuple[str, ...]:
        if self._spec.gives_any_output:
            return tuple(dict.fromkeys(names))
        return super()._check_outputs(names)
