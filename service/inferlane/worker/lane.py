"""A lane: one instance of a model, and the thread that runs it."""

import functools
import json
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from time import monotonic

from inferlane.core.allocator import give_back_free_blocks
from inferlane.core.errors import LoadError, describe, printable
from inferlane.core.padding import Padding
from inferlane.core.values import config_to_json
from inferlane.ipc.messages import Answer, Done
from inferlane.worker.merging import MergedTask, partition
from inferlane.worker.runtimes.base import Instance, Merging, Runtime, RuntimeFactory
from inferlane.worker.runtimes.failures import batch_failure, log_failure, model_traceback
from inferlane.worker.runtimes.load_queue import Ticket, current_ticket
from inferlane.worker.task import CANCELLED, RequestTask, TaskContext, fetch_inputs

_NEVER = Merging.NEVER  # a member is slow to look up in its class


class Lane:
    """The public methods only queue work, so that the inbox may call them. `serve` does it."""

    _runtime: Runtime

    def __init__(self, instance: Instance, context: TaskContext) -> None:
        self.context = context
        self._instance = instance
        self._outbox = context.connection.outbox
        self._id = context.services.lane_id
        self._work: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._ticket = Ticket(instance.stuck_timeout)
        self._initialized = False
        self._has_sequences = False
        self._finalized = False
        self._last_direct = Done(self._id)  # with the times of the last direct call

    def serve(self) -> None:
        """Do the queued work until the lane is finalized."""
        current_ticket.set(self._ticket)
        take = self.context.connection.inbox.take
        while not self._finalized:
            take(self._work)()

    def open(self, question_id: int, factory: RuntimeFactory) -> None:
        def step() -> None:
            self._runtime = factory(self._instance, self.context.services)
            self.context.picks_outputs = self._runtime.picks_outputs
            self.context.reuses_outputs = self._runtime.reuses_outputs

        self._queue_step(question_id, step)

    def complete(self, question_id: int, config_json: str) -> None:
        def step() -> str:
            return config_to_json(self._runtime.complete(json.loads(config_json)))

        self._queue_step(question_id, step)

    def initialize(self, question_id: int, config_json: str, padding: Padding | None) -> None:
        def step() -> bool:
            self.context.padding = padding
            config = json.loads(config_json)
            states = config.get("sequence_batching", {}).get("state", ())
            self.context.declared_outputs = frozenset(
                [*(t["name"] for t in config["output"]), *(s["output_name"] for s in states)]
            )
            self._has_sequences = "sequence_batching" in config
            self._runtime.initialize(config)
            self._initialized = True
            give_back_free_blocks()  # loading often holds the weights twice
            return self._runtime.probe is not None

        self._queue_step(question_id, step)

    def finalize(self, question_id: int) -> None:
        def step() -> None:
            self._finalized = True
            if self._initialized:
                self._runtime.finalize()

        self._ticket.cancel()  # at once, since the lane's thread may be stuck in its load
        self._queue_step(question_id, step)

    def probe(self, question_id: int) -> None:
        """Ask on a thread of its own, so that a long `execute` does not delay the answer."""
        arguments = (question_id, self._runtime.probe)
        threading.Thread(target=self._answer, args=arguments, name="is_ready", daemon=True).start()

    def run(self, tasks: list[RequestTask], *, is_direct: bool = False) -> None:
        self._work.put(functools.partial(self._run, tasks, is_direct))

    def abort_sequence(self, sequence_id: int | str, reason: str) -> None:
        def step() -> None:
            try:
                self._runtime.abort_sequence(sequence_id, reason)
            except BaseException as error:
                log_failure(self.context.services, "on_sequence_abort", error, [])

        self._work.put(step)

    def end_lease(self) -> None:
        """To the front end, a lease is one batch: the call that is open, if one is."""
        self._work.put(lambda: self._outbox.send(self._last_direct))

    def _queue_step(self, question_id: int, step: Callable[[], object]) -> None:
        self._work.put(functools.partial(self._answer, question_id, step))

    def _answer(self, question_id: int, step: Callable[[], object]) -> None:
        try:
            answer = Answer(question_id, step(), None)
        except LoadError as error:
            answer = Answer(question_id, None, printable(str(error)))
        except BaseException as error:
            text = f"{describe(error)}\n{model_traceback(error)}"
            answer = Answer(question_id, None, printable(text))
        self._outbox.send(answer)
        if answer.error:  # a model that is never ready gets no request that could notice this
            self.context.services.exit_if_device_faulted()

    def _run(self, tasks: list[RequestTask], is_direct: bool) -> None:
        began, placing = monotonic(), 0.0
        fetch_inputs(tasks, self._has_sequences)
        runnable = []
        for task in tasks:
            # A sequence model may tell sequences apart by their place, so none may drop out.
            skipped = task.is_cancelled() and not self._has_sequences
            if refusal := CANCELLED if skipped else task.refusal:
                task.respond(None, error=refusal, flush=False)
            else:
                runnable.append(task)
        if (merging := self._runtime.merging) is not _NEVER:
            for group in partition(runnable, merging, self.context.padding):
                placing += self._execute([MergedTask(group, self._instance, self.context)], group)
        elif runnable:
            placing = self._execute(runnable, runnable)
        if is_direct:
            self._last_direct = Done(self._id, placing, monotonic() - began)
        else:
            self._runtime.when_finished(
                lambda: self._outbox.send(Done(self._id, placing, monotonic() - began))
            )

    def _execute(
        self, tasks: Sequence[RequestTask | MergedTask], requests: list[RequestTask]
    ) -> float:
        """Returns the seconds that placing the inputs took."""
        began = placed = monotonic()
        try:
            for task in tasks:
                if not (task.has_plain_inputs and self._runtime.takes_plain_inputs):
                    task.place_inputs(self._runtime.place)
            placed = monotonic()
            for request in requests:
                if not request.began:  # a rescheduled request keeps its first start time
                    request.began, request.placed = began, placed
            self._runtime.execute(tasks)
        except BaseException as error:
            log_failure(self.context.services, "a batch", error, tasks)
            failure = batch_failure(self._instance.name, error)
            for task in tasks:
                task.respond(None, error=failure, flush=False)
        return placed - began
