"""The inputs that the server adds to a sequence's requests: controls and implicit state."""

import math
from collections.abc import Iterable

import numpy as np

from inferlane.core import strings
from inferlane.core.datatypes import BYTES, STORAGE
from inferlane.core.errors import Code, InferenceError, invalid
from inferlane.core.request import SEQUENCE_END, SEQUENCE_START, Request, Tensor
from inferlane.core.spec import ControlSpec, ModelSpec, SequencePolicy, fits, show


class SequenceInputs:
    def __init__(self, spec: ModelSpec, policy: SequencePolicy) -> None:
        self._spec = spec
        self._policy = policy
        self._batch = (1,) if spec.max_batch_size else ()
        self._controls = {control.name for control in policy.controls}
        self._added = self._controls | {state.input for state in policy.states}

    def check_id(self, sequence_id: int | str) -> None:
        """Raises InferenceError if a CORRID control could not carry it."""
        for control in self._policy.controls:
            if control.kind != "CORRID" or control.datatype == BYTES:
                continue
            if (
                isinstance(sequence_id, str)
                or sequence_id > np.iinfo(STORAGE[control.datatype]).max
            ):
                raise invalid(
                    f"model '{self._spec.name}' takes the sequence id as its {control.datatype} "
                    f"input '{control.name}', which cannot hold {repr(sequence_id)[:200]}"
                )

    def initial_state(self) -> dict[str, Tensor]:
        return {
            s.input: Tensor(s.input, s.datatype, self._batch + s.initial_dims, s.initial)
            for s in self._policy.states
        }

    def complete(self, request: Request, state: dict[str, Tensor]) -> None:
        """Give a request its added inputs, in place of any that it had the last time it ran."""
        request.inputs = [
            *(tensor for tensor in request.inputs if tensor.name not in self._added),
            *self._control_tensors(request),
            # Shared, so that it is still whole if the model overwrites it and then fails.
            *(Tensor(t.name, t.datatype, t.shape, t.data, shared=True) for t in state.values()),
        ]

    def filler(self, like: Request) -> Request:
        """A request of the same shapes that holds the place of a slot with nothing to do."""
        zeros = [_zeros(tensor) for tensor in like.inputs if tensor.name not in self._controls]
        return Request([*zeros, *self._control_tensors(None)], like.outputs)

    def next_state(self, outputs: Iterable[Tensor]) -> dict[str, Tensor]:
        """The state that a response sets. Raises InferenceError if it contradicts the config."""
        by_name = {tensor.name: tensor for tensor in outputs}
        state = {}
        for declared in self._policy.states:
            if (tensor := by_name.get(declared.output)) is None:
                continue
            expected = self._batch + declared.dims
            if tensor.datatype != declared.datatype or not fits(tensor.shape, expected):
                raise InferenceError(
                    Code.INTERNAL,
                    f"model '{self._spec.name}' returned the state '{tensor.name}' as "
                    f"{tensor.datatype} {show(tensor.shape)}, but its config says "
                    f"{declared.datatype} {show(expected)}",
                )
            tensor.shared = True
            state[declared.input] = Tensor(
                declared.input, tensor.datatype, tensor.shape, tensor.data
            )
        return state

    def _control_tensors(self, request: Request | None) -> list[Tensor]:
        return [
            Tensor(control.name, control.datatype, (*self._batch, 1), _value(control, request))
            for control in self._policy.controls
        ]


def _value(control: ControlSpec, request: Request | None) -> bytes:
    if control.kind != "CORRID":
        flag = {"START": SEQUENCE_START, "END": SEQUENCE_END}.get(control.kind)
        return control.false_true[bool(request and (flag is None or request.flags & flag))]
    if control.datatype == BYTES:
        return strings.pack([request.correlation_id if request else ""])
    return np.array(request.correlation_id if request else 0, STORAGE[control.datatype]).tobytes()


def _zeros(like: Tensor) -> Tensor:
    size = math.prod(like.shape) * strings.PREFIX_SIZE if like.datatype == BYTES else like.nbytes
    return Tensor(like.name, like.datatype, like.shape, bytes(size))
