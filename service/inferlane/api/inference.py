"""What a client may ask of an inference beyond its tensors: classes, and shared memory."""

from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

from inferlane.api import classification
from inferlane.api.shared_memory import Place, Regions, Span
from inferlane.core import hosting
from inferlane.core.errors import Code, InferenceError, invalid
from inferlane.core.request import Call, Deliver, Parameter, Request, Response, Servable, Tensor

# What protobuf can carry, and so the limit on every way in.
MAX_REQUEST_BYTES = (1 << 31) - 1
# An entry takes a few bytes to send, and microseconds of the event loop to read.
_MAX_ENTRIES = 1 << 14


class Extras:
    """Gathered from the parameters of a request's tensors. It may serve many requests."""

    def __init__(self) -> None:
        self.inputs: dict[str, Place] = {}
        self.outputs: dict[str, Place] = {}
        self.classes: dict[str, int] = {}
        self.hints: dict[str, Parameter] = {}  # for a hosted model

    def __bool__(self) -> bool:
        return bool(self.inputs or self.outputs or self.classes or self.hints)

    def read_input(self, name: str, parameters: Mapping[str, Any]) -> bool:
        """Whether the input's data is in shared memory. Raises InferenceError, like the next."""
        for key in hosting.TENSOR_PARAMETERS:
            if isinstance(value := parameters.get(key), bool | str):
                self.hints[hosting.tensor_parameter(key, name)] = value
        if place := Place.of(name, parameters):
            self.inputs[name] = place
        return place is not None

    def read_output(self, name: str, parameters: Mapping[str, Any]) -> None:
        if place := Place.of(name, parameters):
            self.outputs[name] = place
        count = parameters.get("classification", 0)
        if type(count) is not int or count < 0:
            raise invalid(
                f"invalid value for 'classification' of output '{name}', expected an integer >= 0, "
                f"got {repr(count)[:200]}"
            )
        if count and place:
            raise invalid(
                f"output '{name}' can't set both 'shared_memory_region' and 'classification'"
            )
        if count:
            self.classes[name] = count


class Written(NamedTuple):
    """Implements `Handle` for an output that has gone to the client's shared memory."""

    place: Place
    nbytes: int

    def view(self) -> memoryview:
        return memoryview(b"")


def check_counts(**entries: Sized) -> None:
    for kind, found in entries.items():
        if len(found) > _MAX_ENTRIES:
            raise invalid(f"a request has at most {_MAX_ENTRIES} {kind}, got {len(found)}")


def require_one_answer(model: Servable, call: str, instead: str) -> None:
    if model.spec.decoupled:
        raise InferenceError(
            Code.UNSUPPORTED,
            f"{call} doesn't support models with decoupled transaction policy; "
            f"call '{model.spec.name}' through {instead}",
        )


def submit(
    model: Servable, request: Request, extras: Extras | None, regions: Regions, deliver: Deliver
) -> Call:
    """`Servable.submit`, with the extras. An input in shared memory comes with empty data."""
    if extras is None:
        return model.submit(request, deliver)
    spec = model.spec
    if spec.plan or spec.steps:
        request.parameters = {**request.parameters, **extras.hints}
    spans = {name: regions.span(place) for name, place in extras.outputs.items()}
    for name in extras.classes.keys() & spec.outputs.keys():
        classification.check(name, spec.outputs[name].datatype)
    sources = {name: regions.span(place) for name, place in extras.inputs.items()}
    total = sum(place.byte_size for place in extras.inputs.values())
    if total > MAX_REQUEST_BYTES:
        raise invalid(f"a request's inputs have at most {MAX_REQUEST_BYTES} bytes, got {total}")
    contents = {name: span.read() for name, span in sources.items()}
    for tensor in request.inputs:
        tensor.data = contents.get(tensor.name, tensor.data)

    def finish(tensor: Tensor) -> Tensor:
        if count := extras.classes.get(tensor.name):
            labels = spec.output(tensor.name).labels
            return classification.classify(tensor, count, labels, batched=bool(spec.max_batch_size))
        return _written(tensor, spans[tensor.name]) if tensor.name in spans else tensor

    def deliver_finished(response: Response) -> None:
        try:
            if response.outputs:
                response.outputs = [finish(tensor) for tensor in response.outputs]
        except InferenceError as error:
            response = Response(error=error.with_traceback(None), final=response.final)
        deliver(response)

    return model.submit(request, deliver_finished)


def _written(tensor: Tensor, span: Span) -> Tensor:
    span.write(tensor.name, tensor.content())
    return Tensor(tensor.name, tensor.datatype, tensor.shape, Written(span.place, tensor.nbytes))
