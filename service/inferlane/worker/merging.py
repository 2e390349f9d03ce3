"""Runs several requests as one: inputs joined by rows, and outputs split by them again."""

from collections.abc import Callable, Hashable, Sequence

from inferlane.core.arrays import Array
from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Parameter
from inferlane.core.spec import show
from inferlane.ipc.messages import Retry
from inferlane.runtimes.base import Instance, Merging, NamedArrays
from inferlane.worker.task import RequestTask, TaskContext


def partition(tasks: Sequence[RequestTask], merging: Merging) -> list[list[RequestTask]]:
    """The groups within which merging cannot change an answer, each in its order of arrival."""
    groups: dict[Hashable, list[RequestTask]] = {}
    for task in tasks:
        key: Hashable = frozenset([(name, array.shape[1:]) for name, array in task.inputs])
        if not task.inputs:  # it has no rows to tell its answer by
            key = task
        elif merging is Merging.IF_ALIKE:
            header = task.header
            # By repr, since True, 1 and 1.0 are equal but look different to the model.
            parameters = repr(sorted(header.parameters.items())) if header.parameters else ""
            asked = (header.correlation_id, header.flags, header.timeout_us)
            key = (key, parameters, frozenset(header.outputs), asked)
        groups.setdefault(key, []).append(task)
    return list(groups.values())


class MergedTask:
    """Implements `Task`, for a model that is not decoupled."""

    keepsake = None

    def __init__(self, tasks: list[RequestTask], instance: Instance, context: TaskContext) -> None:
        self._tasks = tasks
        self._instance = instance
        self._context = context
        self._rows = [task.inputs[0][1].shape[0] for task in tasks if task.inputs]
        self._inputs: NamedArrays = []
        self.call_ids = [task.header.call_id for task in tasks]
        self.header = tasks[0].header
        if len(tasks) > 1:
            headers = [task.header for task in tasks]
            outputs = tuple(dict.fromkeys(name for h in headers for name in h.outputs))
            leaving = {name for h in headers for name in h.outputs if name not in h.keep}
            keep = tuple(name for name in outputs if name not in leaving)
            self.header = self.header._replace(request_id="", outputs=outputs, keep=keep)

    def place_inputs(self, place: Callable[[Sequence[Array]], Array]) -> None:
        parts: dict[str, list[Array]] = {}
        for task in self._tasks:
            for name, array in task.take_inputs():
                parts.setdefault(name, []).append(array)
        self._inputs = [(name, place(arrays)) for name, arrays in parts.items()]

    def take_inputs(self) -> NamedArrays:
        inputs, self._inputs = self._inputs, []
        return inputs

    def is_cancelled(self) -> bool:
        return all(task.is_cancelled() for task in self._tasks)

    def respond(
        self,
        outputs: NamedArrays | None,
        parameters: dict[str, Parameter] | None = None,
        error: InferenceError | None = None,
        *,
        final: bool = True,
        flush: bool = True,
    ) -> None:
        error = error or self._mismatch(outputs or [])
        if error is None:
            self._split(outputs or [], parameters)
        else:
            self._context.services.exit_if_device_faulted()
            self._retry_in_halves()
            for task in self._tasks:
                task.respond(None, parameters, error, flush=False)
        if flush:
            self._context.connection.outbox.flush()

    def reschedule(self, keepsake: object) -> None:
        raise AssertionError("the requests of a Python sequence model are never merged")

    def abandon(self, error: InferenceError) -> None:
        self._retry_in_halves()
        for task in self._tasks:
            task.abandon(error)
        self._context.connection.outbox.flush(wait=False)

    def _mismatch(self, outputs: NamedArrays) -> InferenceError | None:
        rows = sum(self._rows)
        for name, array in outputs:
            if rows and name in self.header.outputs and array.shape[:1] != (rows,):
                return InferenceError(
                    Code.INTERNAL,
                    f"model '{self._instance.model}' was given {rows} rows but returned output "
                    f"'{name}' with the shape {show(array.shape)}; each output needs one row for "
                    "each row of input, or it cannot be told which request a row belongs to",
                )
        return None

    def _split(self, outputs: NamedArrays, parameters: dict[str, Parameter] | None) -> None:
        if len(self._tasks) == 1:
            self._tasks[0].respond(outputs, parameters, flush=False)
            return
        # One download for the batch, and not one for each request.
        to_host, keep = self._context.services.devices.to_host, self.header.keep
        outputs = [
            (name, array if name in keep else to_host(array))
            for name, array in self._context.wanted(outputs, self.header.outputs)
        ]
        start = 0
        for task, rows in zip(self._tasks, self._rows, strict=True):
            share = [(name, array.rows(start, start + rows)) for name, array in outputs]
            task.respond(share, parameters, flush=False)
            start += rows

    def _retry_in_halves(self) -> None:
        """End the tasks by handing them back to the front end, which still has their inputs."""
        tasks = [task for task in self._tasks if not task.ended]
        if not self._instance.isolate_failures or len(self._tasks) < 2:
            return
        for task in tasks:
            task.end()
        call_ids, middle = [task.header.call_id for task in tasks], len(tasks) // 2
        for half in (call_ids[middle:], call_ids[:middle]):  # each goes to the queue's head
            if half:
                self._context.connection.outbox.post(Retry(half))
