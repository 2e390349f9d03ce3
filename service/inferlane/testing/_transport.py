"""Carries a client's requests to a model in this process, with the checks that a server makes."""

import weakref
from collections.abc import Generator, Iterable
from typing import NoReturn

import inferlane_client as client
from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import SEQUENCE_END, SEQUENCE_START, Request, Tensor
from inferlane.core.spec import ModelSpec, TensorSpec
from inferlane.server.api import parameters
from inferlane.server.scheduling.queues.sequence_inputs import SequenceInputs
from inferlane.server.scheduling.validation.inputs import InputChecker
from inferlane.server.scheduling.validation.outputs import OutputChecker
from inferlane.testing._conversions import to_error
from inferlane.testing._loading import Loaded
from inferlane.testing._task import LocalTask
from inferlane_client import _messages as wire

_CANCELLED = InferenceError(Code.CANCELLED, "the model has been closed")


class LocalTransport:
    def __init__(self, model: Loaded) -> None:
        spec = self._spec = model.spec
        self.metadata = client.ModelMetadata(
            spec.name,
            spec.platform,
            _describe(spec, spec.inputs.values()),
            _describe(spec, spec.outputs.values()),
        )
        self._model = model
        self._inputs = InputChecker(spec)
        self._outputs = OutputChecker(spec, strict=True)
        self._sequences = SequenceInputs(spec, spec.sequences) if spec.sequences else None
        self._states: dict[int | str, dict[str, Tensor]] = {}
        self._tasks: weakref.WeakSet[LocalTask] = weakref.WeakSet()
        self._is_closed = False

    def infer(self, request: wire.Request) -> wire.Reply:
        return self.batch([request])[0]

    def batch(self, requests: list[wire.Request]) -> list[wire.Reply]:
        if self._spec.decoupled:
            raise client.Unsupported(f"model '{self._spec.name}' is decoupled; call `stream`")
        tasks = self._start(requests)
        try:
            return [self._reply(*pair) for pair in zip(tasks, requests, strict=True)]
        finally:
            for task in tasks:
                task.cancel(_CANCELLED)

    def stream(self, request: wire.Request) -> Generator[wire.Reply, None, None]:
        [task] = self._start([request])
        try:
            while not (reply := self._reply(task, request)).final:
                yield reply
            yield reply
        finally:
            task.cancel(_CANCELLED)

    def duplex(self, options: wire.Options) -> NoReturn:
        raise client.Unsupported("a session needs a LocalServer")

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            for task in list(self._tasks):
                task.cancel(_CANCELLED)
            self._model.finalize()

    def _start(self, requests: list[wire.Request]) -> list[LocalTask]:
        if self._is_closed:
            raise to_error(_CANCELLED)
        try:
            tasks = [self._accept(request) for request in requests]
        except InferenceError as error:
            raise to_error(error) from None
        self._tasks.update(tasks)
        if tasks:
            self._model.execute(tasks)
        return tasks

    def _accept(self, sent: wire.Request) -> LocalTask:
        inputs = [Tensor(t.name, t.datatype, t.shape, bytes(t.data)) for t in sent.inputs]
        request = Request(
            inputs, parameters.header("", sent.options.outputs, sent.options.parameters)
        )
        rows = self._inputs.accept(request).rows
        header = request.header
        if self._sequences:
            self._sequences.check(request)
            if header.correlation_id and header.flags & SEQUENCE_START:
                self._states[header.correlation_id] = self._sequences.initial_state()
            if header.correlation_id not in self._states:
                problem = f"model '{self._spec.name}' takes sequences; begin one with `sequence()`"
                raise InferenceError(Code.INVALID_ARG, problem)
            self._sequences.complete(request, self._states[header.correlation_id])
            self._sequences.ask_for_state(request)
        return LocalTask(request, rows, self._model.services.devices)

    def _reply(self, task: LocalTask, request: wire.Request) -> wire.Reply:
        response, cause = task.take(request.options.timeout)
        if cause and not isinstance(cause, Exception):  # Ctrl-C, or pytest's own outcomes
            raise cause
        header, outputs = task.header, response.outputs or ()
        try:
            if response.error:
                raise response.error
            if self._sequences and header.correlation_id in self._states:
                self._states[header.correlation_id] |= self._sequences.next_state(outputs)
                if response.final and header.flags & SEQUENCE_END:
                    del self._states[header.correlation_id]
            wanted = [
                t for t in outputs if t.name in (request.options.outputs or self._spec.outputs)
            ]
            self._outputs.check(wanted, None if self._spec.decoupled else task.rows)
        except InferenceError as error:
            raise to_error(error) from cause
        tensors = [wire.Tensor(t.name, t.datatype, t.shape, t.content()) for t in wanted]
        return wire.Reply(tensors, dict(response.parameters or {}), final=response.final)


def _describe(spec: ModelSpec, tensors: Iterable[TensorSpec]) -> tuple[client.TensorMetadata, ...]:
    return tuple(client.TensorMetadata(t.name, t.datatype, spec.full_shape(t)) for t in tensors)
