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

    def check(self, request: Request) -> None:
        """Raises InferenceError for what would otherwise fail once the request is in a batch.

        By then its sequence counts on it having run, and a `direct` batch on its place.
        """
        sequence_id = request.header.correlation_id
        for control in self._policy.controls:
            if control.kind == "CORRID" and not _can_hold(control.datatype, sequence_id):
                raise invalid(
                    f"model '{self._spec.name}' takes the sequence id as its {control.datatype} "
                    f"input '{control.name}', which cannot hold {repr(sequence_id)[:200]}"
                )
        for tensor in request.inputs:
            if tensor.datatype == BYTES:  # other models leave the large ones to their workers
                count = math.prod(tensor.shape)
                try:
                    strings.unpack(bytes(tensor.content()), count)
                except ValueError as cause:
                    raise invalid(strings.count_mismatch(tensor.name, count, cause)) from None

    def ask_for_state(self, request: Request) -> tuple[str, ...]:
        """Add the state to the request's outputs. Returns those that its caller did not ask for."""
        asked = request.header.outputs
        added = tuple(s.output for s in self._policy.states if s.output not in asked)
        states = {state.output for state in self._policy.states}
        export = tuple(pair for pair in request.header.export if pair[0] not in states)
        request.amend(outputs=asked + added, export=export)  # a state may wait for a long time
        return added

    def initial_state(self) -> dict[str, Tensor]:
        return {
            s.input: Tensor(s.input, s.datatype, self._batch + s.initial_dims, s.initial)
            for s in self._policy.states
        }

    def complete(self, request: Request, state: dict[str, Tensor]) -> None:
        """Give the request a new list of inputs, with the added ones."""
        given = map(_lent, request.inputs) if self._policy.iterative else request.inputs
        request.inputs = [*given, *self._control_tensors(request), *map(_lent, state.values())]

    def filler(self, like: Request) -> Request:
        """A request of the same shapes that holds the place of a slot with nothing to do."""
        zeros = [_zeros(tensor) for tensor in like.inputs if tensor.name not in self._controls]
        return Request([*zeros, *self._control_tensors(None)])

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


def _can_hold(datatype: str, sequence_id: int | str) -> bool:
    if datatype == BYTES:  # JSON can spell a lone surrogate, and UTF-8 cannot
        return not any("\ud800" <= character <= "\udfff" for character in str(sequence_id))
    return isinstance(sequence_id, int) and 0 <= sequence_id <= np.iinfo(STORAGE[datatype]).max


def _value(control: ControlSpec, request: Request | None) -> bytes:
    if control.kind != "CORRID":
        flag = {"START": SEQUENCE_START, "END": SEQUENCE_END}.get(control.kind)
        return control.false_true[bool(request and (flag is None or request.header.flags & flag))]
    if control.datatype == BYTES:
        return strings.pack([request.header.correlation_id if request else ""])
    return np.array(
        request.header.correlation_id if request else 0, STORAGE[control.datatype]
    ).tobytes()


def _lent(tensor: Tensor) -> Tensor:
    """The model may overwrite it, and the original is still whole for the next run."""
    return Tensor(tensor.name, tensor.datatype, tensor.shape, tensor.data, shared=True)


def _zeros(like: Tensor) -> Tensor:
    size = math.prod(like.shape) * strings.PREFIX_SIZE if like.datatype == BYTES else like.nbytes
    return Tensor(like.name, like.datatype, like.shape, bytes(size))
