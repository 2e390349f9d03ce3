"""Finds BLS calls that can never run, because every instance that they need waits for them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from inferlane.core.errors import Code, InferenceError
from inferlane.core.statistics import Failure
from inferlane.server.scheduling.dispatcher import Dispatcher
from inferlane.server.scheduling.executor import Batch, Executor
from inferlane.server.scheduling.job import Job


class WaitGraph:
    """The jobs that each running batch waits for."""

    def __init__(self) -> None:
        # With each job: its model's dispatcher, and whether the wait is certain.
        self._waits: dict[Batch, dict[Job, tuple[Dispatcher, bool]]] = {}

    def add(self, batch: Batch, job: Job, dispatcher: Dispatcher, is_certain: bool) -> None:
        def remove(job: Job) -> None:
            del self._waits[batch][job]
            if not self._waits[batch]:
                del self._waits[batch]

        if job not in (jobs := self._waits.setdefault(batch, {})):
            jobs[job] = (dispatcher, is_certain)
            job.at_end(remove)

    def are_stuck(self, executors: Sequence[Executor], *, certainly: bool) -> bool:
        """Whether none of them can ever finish its batch."""
        if not executors or not all(e.batches and e.batches[0] in self._waits for e in executors):
            return False
        # Suppose that every executor within reach is stuck, then clear those that have a way out.
        needs: dict[Executor, list[Sequence[Executor]]] = {}
        unvisited = list(executors)
        while unvisited:
            if (executor := unvisited.pop()) not in needs:
                needs[executor] = self._needs(executor, certainly)
                unvisited += [other for choices in needs[executor] for other in choices]
        stuck = set(needs)
        while free := {each for each in stuck if not any(map(stuck.issuperset, needs[each]))}:
            stuck -= free
        return stuck.issuperset(executors)

    def _needs(self, executor: Executor, certainly: bool) -> list[Sequence[Executor]]:
        """For each job that the executor waits for, the executors of which one must move."""
        waits = self._waits.get(executor.batches[0], {}) if executor.batches else {}
        return [
            choices
            for job, (dispatcher, is_certain) in waits.items()
            if (is_certain or not certainly) and (choices := dispatcher.executors_needed(job))
        ]


@dataclass(slots=True)
class CallingBatch:
    """Implements `Waiter` for the batch during which a model makes a call.

    If `execute` makes the call, it certainly waits, so a cycle is refused at once. If a thread
    makes it, only time can tell, so the call fails once the cycle has lasted for the stuck timeout.
    """

    graph: WaitGraph
    executor: Executor
    batch: Batch
    is_certain: bool

    def wait_for(self, job: Job, model: str, dispatcher: Dispatcher) -> None:
        def is_deadlocked(*, certainly: bool) -> bool:
            is_running = self.executor.batches and self.executor.batches[0] is self.batch
            needed = dispatcher.executors_needed(job) if is_running else ()
            return self.graph.are_stuck(needed, certainly=certainly)

        def fail_if_deadlocked() -> None:
            if is_deadlocked(certainly=False):
                lasted = f". It has waited {timeout:g} s (inferlane.stuck_timeout_secs)"
                job.fail(self._error(model, lasted), Failure.REJECTED)

        self.graph.add(self.batch, job, dispatcher, self.is_certain)
        if not is_deadlocked(certainly=False):
            return
        if self.is_certain and is_deadlocked(certainly=True):
            raise self._error(model)
        instance = self.executor.instance
        if timeout := instance.limit(instance.spec.stuck_timeout):
            timer = asyncio.get_running_loop().call_later(timeout, fail_if_deadlocked)
            job.at_end(lambda _: timer.cancel())

    def _error(self, model: str, more: str = "") -> InferenceError:
        return InferenceError(
            Code.UNAVAILABLE,
            f"the call from '{self.executor.instance.model}' would deadlock: every instance of "
            f"'{model}' is waiting for it, directly or through other models. Break the cycle, or "
            f"raise the count in instance_group{more}",
        )
