"""Runs several requests as one: inputs joined by rows, and outputs split by them again."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence

from inferlane.core.arrays import Array
from inferlane.core.errors import Code, InferenceError
from inferlane.core.padding import OUTPUT_LENGTH_AXIS, Axes, Padding, with_length
from inferlane.core.request import Parameter
from inferlane.core.spec import show
from inferlane.core.statistics import Usage
from inferlane.ipc.messages import Retry
from inferlane.worker.padding import lengths_of, pad, trim
from inferlane.worker.runtimes.base import Instance, Merging, NamedArrays, Task
from inferlane.worker.runtimes.failures import batch_failure
from inferlane.worker.task import RequestTask, TaskContext


def partition(
    tasks: Sequence[RequestTask], merging: Merging, padding: Padding | None
) -> list[list[RequestTask]]:
    """The groups within which merging cannot change an answer, each in its order of arrival."""
    groups: dict[Hashable, list[RequestTask]] = {}
    for task in tasks:
        key: Hashable
        if padding:
            axes = padding.inputs
            key = frozenset(
                [(n, with_length(a.shape, axes.get(n, ()), -1)[1:]) for n, a in task.inputs]
            )
        else:
            key = frozenset([(name, array.shape[1:]) for name, array in task.inputs])
        if not task.inputs:  # it has no rows to split the outputs by, so it runs alone
            key = task
        elif merging is Merging.IF_ALIKE:
            header = task.header
            # By repr, since True, 1 and 1.0 are equal but look different to the model.
            parameters = repr(sorted(header.parameters.items())) if header.parameters else ""
            asked = (header.correlation_id, header.flags, header.timeout_us)
            key = (key, parameters, frozenset(header.outputs), asked)
        groups.setdefault(key, []).append(task)
    return list(groups.values())


class MergedTask(Task):
    """Several requests as one, for a model that is not decoupled."""

    has_plain_inputs = False  # they have yet to be joined

    def __init__(self, tasks: list[RequestTask], instance: Instance, context: TaskContext) -> None:
        self._tasks = tasks
        self._instance = instance
        self._context = context
        self._rows = [task.inputs[0][1].shape[0] for task in tasks if task.inputs]
        self._inputs: NamedArrays = []
        # A model that pads has these, unless the requests leave out every input that has a length.
        self._lengths: list[int] = []
        self._trimmed: Mapping[str, Axes] = {}
        if (padding := context.padding) and (lengths := lengths_of(tasks, padding)):
            self._lengths, self._trimmed = lengths, padding.outputs
        self.call_ids = [task.call_id for task in tasks]
        self.header = tasks[0].header
        self.arrived = tasks[0].arrived
        if len(tasks) > 1:
            headers = [task.header for task in tasks]
            outputs = tuple(dict.fromkeys(name for h in headers for name in h.outputs))
            leaving = {name for h in headers for name in h.outputs if name not in h.keep}
            keep = tuple(name for name in outputs if name not in leaving)
            export = tuple(
                (name, gpu)
                for name, gpu in {pair for h in headers for pair in h.export}
                if all(h.stays(name, gpu) for h in headers if name in h.outputs)
            )
            self.header = self.header._replace(id="", outputs=outputs, keep=keep, export=export)

    def place_inputs(self, place: Callable[[Sequence[Array]], Array]) -> None:
        parts: dict[str, list[Array]] = {}
        for task in self._tasks:
            for name, array in task.take_inputs():
                parts.setdefault(name, []).append(array)
        if self._lengths:
            self._pad(parts)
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

    def abandon(self, error: InferenceError) -> None:
        self._retry_in_halves()
        for task in self._tasks:
            task.abandon(error)
        self._context.connection.outbox.flush(wait=False)

    def _pad(self, parts: dict[str, list[Array]]) -> None:
        """A stream copies only whole blocks, so a short part is padded on the host."""
        padding, services = self._context.padding, self._context.services
        assert padding
        longest = max(self._lengths)
        for name, axes in padding.inputs.items():
            for index, array in enumerate(parts.get(name, ())):
                if self._lengths[index] < longest:
                    on_host = services.devices.to_host(array)
                    parts[name][index] = pad(on_host, axes, longest, padding.values[name])
        real = sum(map(operator.mul, self._rows, self._lengths))
        services.report_usage(Usage(real, sum(self._rows) * longest - real))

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
            # A lone request is checked too, so that the mistake does not first show under load.
            if name in self._trimmed and name in self.header.outputs:
                longest = max(self._lengths)
                if any(array.shape[axis : axis + 1] != (longest,) for axis in self._trimmed[name]):
                    return InferenceError(
                        Code.INTERNAL,
                        f"model '{self._instance.model}' was given the length {longest} but "
                        f"returned output '{name}' with the shape {show(array.shape)}, so it "
                        "cannot be trimmed to each caller's length; name another axis in the "
                        f'parameter {OUTPUT_LENGTH_AXIS}, or put "{name}=none" to send it whole',
                    )
        return None

    def _split(self, outputs: NamedArrays, parameters: dict[str, Parameter] | None) -> None:
        if len(self._tasks) == 1:
            self._tasks[0].respond(outputs, parameters, flush=False)
            return
        # One download for the batch, and not one for each request.
        to_host, header = self._context.services.devices.to_host, self.header
        trimmed = self._trimmed if len(set(self._lengths)) > 1 else {}
        staying = {*header.keep, *(name for name, _ in header.export)}.difference(trimmed)
        wanted = self._context.wanted(outputs, header.outputs)
        outputs = self._context.streams.download(wanted, staying)
        start = 0
        for index, (task, rows) in enumerate(zip(self._tasks, self._rows, strict=True)):
            share = [(name, array.rows(start, start + rows)) for name, array in outputs]
            try:
                if trimmed:
                    length = self._lengths[index]
                    share = [
                        (n, trim(to_host(a), trimmed[n], length) if n in trimmed else a)
                        for n, a in share
                    ]
                task.respond(share, parameters, flush=False)
            except Exception as error:  # these rows cannot be sent, but those of the others can
                task.respond(None, error=batch_failure(self._instance.name, error), flush=False)
            start += rows

    def _retry_in_halves(self) -> None:
        """End the tasks by handing them back to the front end, which still has their inputs."""
        tasks = [task for task in self._tasks if not task.ended]
        if not self._instance.isolate_failures or len(self._tasks) < 2:
            return
        for task in tasks:
            task.end()
        call_ids, middle = [task.call_id for task in tasks], len(tasks) // 2
        for half in (call_ids[middle:], call_ids[:middle]):  # each goes to the queue's head
            if half:
                self._context.connection.outbox.post(Retry(self._context.services.lane_id, half))
