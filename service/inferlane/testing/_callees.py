"""What a model gets from its worker, when a test stands in for the server."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from inferlane.core.arrays import HostArray
from inferlane.core.datatypes import BYTES, from_dtype
from inferlane.core.errors import Code, InferenceError
from inferlane.core.model_metrics import Families, FamilyHandle, Kind
from inferlane.core.statistics import Usage
from inferlane.server.model_log import log_for_model
from inferlane.testing._conversions import code_of, to_host_array, to_tensor
from inferlane.worker.devices.platform import CudaPlatform
from inferlane.worker.devices.registry import Devices
from inferlane.worker.runtimes.base import BlsCall, BlsResponses, NamedArrays, Received
from inferlane_client import Outputs, RemoteError

Arrays: TypeAlias = Mapping[str, Any] | Outputs
StandIn: TypeAlias = Callable[[dict[str, Any]], Arrays | Iterator[Arrays]]


class LocalServices:
    """Implements `Services`."""

    shares_worker = True  # so that each model has its own `utils.py`

    def __init__(self, model: str, callees: Mapping[str, StandIn]) -> None:
        for name, stand_in in callees.items():
            if not callable(stand_in):
                raise TypeError(f"the stand-in for {name!r} must be a function")
        self.devices = Devices(CudaPlatform())
        self._model = model
        self._callees = callees
        self._families = Families()

    def log(self, level: int, text: str, call_ids: Sequence[int] = ()) -> None:
        log_for_model(self._model, level, text)

    def report_usage(self, usage: Usage, *, flush: bool = False) -> None:
        """With no server there are no metrics to add it to."""

    def call(self, call: BlsCall) -> BlsResponses:
        inputs = {name: self.devices.to_host(array) for name, array in call.inputs}
        copies = {name: _as_received(name, array).values for name, array in inputs.items()}
        return _Responses(self._answer(call, copies))

    def is_model_ready(self, name: str, version: str) -> bool:
        return name in self._callees or name == self._model

    def load_model(self, name: str, config: str, files: Mapping[str, bytes]) -> None:
        self._stand_in(name)

    def unload_model(self, name: str, dependents: bool) -> None:
        pass

    def declare_family(self, name: str, description: str, kind: Kind) -> FamilyHandle:
        return self._families.declare(name, description, kind)

    def _stand_in(self, name: str) -> StandIn:
        if name not in self._callees:
            problem = f"model '{name}' has no stand-in; give LocalModel callees={{'{name}': ...}}"
            raise InferenceError(Code.NOT_FOUND, problem)
        return self._callees[name]

    def _answer(self, call: BlsCall, inputs: dict[str, Any]) -> Iterator[Received]:
        """Any other exception is a mistake in the test, and is raised in the model."""
        try:
            result = self._stand_in(call.model)(inputs)
            if not isinstance(result, Iterator):
                yield Received(_outputs(call, result), None, None, True)
            elif call.streaming:
                yield from (Received(_outputs(call, each), None, None, False) for each in result)
                yield Received([], None, None, True)
            else:
                problem = f"model '{call.model}' is decoupled; call it with exec(decoupled=True)"
                raise InferenceError(Code.UNSUPPORTED, problem)
        except InferenceError as error:
            yield Received([], None, error, True)
        except RemoteError as error:
            yield Received([], None, InferenceError(code_of(error), str(error)), True)


class _Responses:
    """Implements `BlsResponses`. The first is computed at once, as a call may not be awaited."""

    def __init__(self, responses: Iterator[Received]) -> None:
        self._responses = responses
        self._due = [next(responses)]

    def take(self) -> Received:
        return self._due.pop() if self._due else next(self._responses)

    def on_arrival(self, callback: Callable[[], None]) -> None:
        callback()

    def cancel(self) -> None:
        cancelled = InferenceError(Code.CANCELLED, "the request was cancelled")
        self._responses = iter([Received([], None, cancelled, True)])


def _outputs(call: BlsCall, result: Arrays) -> NamedArrays:
    values = result.as_dict() if isinstance(result, Outputs) else result
    whose = f"the stand-in for '{call.model}'"
    if not isinstance(values, Mapping):
        raise TypeError(f"{whose} must give a dict of arrays, got {type(values).__name__}")
    arrays: NamedArrays = []
    for name, value in values.items():
        if value is None or (call.header.outputs and name not in call.header.outputs):
            continue
        array = np.asarray(value, order="C")
        datatype = BYTES if array.dtype.kind in "UT" else from_dtype(array.dtype)
        if datatype is None:
            raise TypeError(f"{whose} gave '{name}' as {array.dtype}, which no tensor can hold")
        arrays.append((name, _as_received(name, HostArray(datatype, array))))
    return arrays


def _as_received(name: str, array: HostArray) -> HostArray:
    """A copy, with strings as bytes, as if it had been through a server."""
    return to_host_array(to_tensor(name, array))
