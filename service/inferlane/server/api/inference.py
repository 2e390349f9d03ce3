"""What a client may ask of an inference beyond its tensors: classes, and shared memory."""

import functools
from collections.abc import Mapping, Sized
from dataclasses import replace
from typing import Any, NamedTuple

from inferlane.core.errors import Code, InferenceError, invalid
from inferlane.core.request import Call, Deliver, Request, Response, Servable, Tensor
from inferlane.server.api import classification
from inferlane.server.api.cuda_delivery import CudaDelivery
from inferlane.server.api.cuda_memory import CudaSlice
from inferlane.server.api.shared_memory import Regions, ShmRef, ShmSlice

# The most that protobuf can carry. Every transport has the same limit.
MAX_REQUEST_BYTES = (1 << 31) - 1
# Bounded, since an entry is a few bytes to send but takes the event loop microseconds to read.
_MAX_ENTRIES = 1 << 14


class Extensions:
    """The classification and shared memory that a request asks for. Equal requests share one."""

    def __init__(self) -> None:
        self.inputs: dict[str, ShmRef] = {}
        self.outputs: dict[str, ShmRef] = {}
        self.classes: dict[str, int] = {}

    def __bool__(self) -> bool:
        return bool(self.inputs or self.outputs or self.classes)

    def read_input(self, name: str, parameters: Mapping[str, Any]) -> bool:
        """Whether the input's data is in shared memory. Raises InferenceError."""
        if ref := ShmRef.of(name, parameters):
            self.inputs[name] = ref
        return ref is not None

    def read_output(self, name: str, parameters: Mapping[str, Any]) -> None:
        if ref := ShmRef.of(name, parameters):
            self.outputs[name] = ref
        count = parameters.get("classification", 0)
        if type(count) is not int or count < 0:
            raise invalid(
                f"invalid value for 'classification' of output '{name}', expected an integer >= 0, "
                f"got {repr(count)[:200]}"
            )
        if count and ref:
            raise invalid(
                f"output '{name}' can't set both 'shared_memory_region' and 'classification'"
            )
        if count:
            self.classes[name] = count


class ShmOutput(NamedTuple):
    """Implements `Handle` for an output that has gone to the client's shared memory."""

    nbytes: int

    def view(self) -> memoryview:
        return memoryview(b"")


def check_counts(**entries: Sized) -> None:
    for kind, found in entries.items():
        if len(found) > _MAX_ENTRIES:
            raise invalid(f"a request has at most {_MAX_ENTRIES} {kind}, got {len(found)}")


def refuse_decoupled(model: Servable, call: str, instead: str) -> None:
    if model.spec.decoupled:
        raise InferenceError(
            Code.UNSUPPORTED,
            f"{call} doesn't support models with decoupled transaction policy; "
            f"call '{model.spec.name}' through {instead}",
        )


def submit(
    model: Servable,
    request: Request,
    extensions: Extensions | None,
    regions: Regions | None,
    deliver: Deliver,
) -> Call:
    """`Servable.submit`, with the extensions. An input in shared memory comes with empty data."""
    if extensions is None:
        return model.submit(request, deliver)
    if regions is None and (extensions.inputs or extensions.outputs):
        request.extensions = extensions
        return model.submit(request, deliver)
    spec = model.spec
    targets = {name: regions.resolve(ref) for name, ref in extensions.outputs.items() if regions}
    for name in extensions.classes.keys() & spec.outputs.keys():
        classification.check(name, spec.outputs[name].datatype)
    sources = {name: regions.resolve(ref) for name, ref in extensions.inputs.items() if regions}
    total = sum(ref.byte_size for ref in extensions.inputs.values())
    if total > MAX_REQUEST_BYTES:
        raise invalid(f"a request's inputs have at most {MAX_REQUEST_BYTES} bytes, got {total}")
    for tensor in request.inputs:
        if isinstance(source := sources.get(tensor.name), ShmSlice):
            tensor.data = source.read()
        elif source:
            tensor.data = source if source.nbytes else b""

    def finish(tensor: Tensor) -> Tensor:
        if count := extensions.classes.get(tensor.name):
            labels = spec.output(tensor.name).labels
            return classification.classify(tensor, count, labels, batched=bool(spec.max_batch_size))
        if isinstance(target := targets.get(tensor.name), ShmSlice):
            target.ref.check_room(tensor.name, tensor.nbytes)
            target.write(tensor.content())
            return replace(tensor, data=ShmOutput(tensor.nbytes))
        return tensor

    async def finish_with_cuda(tensor: Tensor) -> Tensor:
        if isinstance(tensor.data, CudaSlice):  # an ensemble has handed an input back
            tensor = replace(tensor, data=await tensor.data.fetch(None))
        if not isinstance(target := targets.get(tensor.name), CudaSlice):
            return finish(tensor)
        extensions.outputs[tensor.name].check_room(tensor.name, tensor.nbytes)
        if tensor.nbytes:
            await target.write(tensor)
        return replace(tensor, data=ShmOutput(tensor.nbytes))

    if any(isinstance(each, CudaSlice) for each in (*sources.values(), *targets.values())):
        on_gpu = ((name, t) for name, t in targets.items() if isinstance(t, CudaSlice))
        request.amend(export=tuple((name, t.gpu) for name, t in on_gpu if t.has_ipc))
        return CudaDelivery(functools.partial(model.submit, request), finish_with_cuda, deliver)

    def deliver_finished(response: Response) -> None:
        try:
            if response.outputs:
                response.outputs = [finish(tensor) for tensor in response.outputs]
        except InferenceError as error:
            response = Response(error=error.with_traceback(None), final=response.final)
        deliver(response)

    return model.submit(request, deliver_finished)
