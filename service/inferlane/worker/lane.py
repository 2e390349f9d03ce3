"""A lane: one instance of a model, and the thread that runs it."""

import functools
import json
import logging
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from time import monotonic
from typing import Any

from inferlane.core.allocator import give_back_free_blocks
from inferlane.core.errors import Code, InferenceError, LoadError, describe
from inferlane.ipc.messages import Answer, Done
from inferlane.runtimes.base import Instance, Merging, Runtime, RuntimeFactory, Task
from inferlane.runtimes.failures import batch_failure, model_traceback
from inferlane.worker.merging import MergedTask, partition
from inferlane.worker.task import RequestTask, TaskContext

_CANCELLED = InferenceError(Code.CANCELLED, "the request was cancelled before it ran")


class Lane:
    """The public methods only queue work, so that the inbox may call them. `serve` does it."""

    _runtime: Runtime

    def __init__(self, lane_id: int, instance: Instance, context: TaskContext) -> None:
        self.context = context
        self._instance = instance
        self._outbox = context.connection.outbox
        self._id = lane_id
        self._work: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._initialized = False
        self._has_sequences = False
        self._finalized = False

    def serve(self) -> None:
        """Do the queued work until the lane is finalized."""
        take = self.context.connection.inbox.take
        while not self._finalized:
            take(self._work)()

    def open(self, question_id: int, factory: RuntimeFactory) -> None:
        def step() -> None:
            self._runtime = factory(self._instance, self.context.services)

        self._queue_step(question_id, step)

    def complete(self, question_id: int, config_json: str) -> None:
        def step() -> str:
            return json.dumps(self._runtime.complete(json.loads(config_json)), default=_plain)

        self._queue_step(question_id, step)

    def initialize(self, question_id: int, config_json: str) -> None:
        def step() -> bool:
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

        self._queue_step(question_id, step)

    def probe(self, question_id: int) -> None:
        """Ask on a thread of its own, so that a long `execute` does not delay the answer."""
        arguments = (question_id, self._runtime.probe)
        threading.Thread(target=self._answer, args=arguments, name="is_ready", daemon=True).start()

    def run(self, tasks: list[RequestTask]) -> None:
        self._work.put(functools.partial(self._run, tasks))

    def _queue_step(self, question_id: int, step: Callable[[], object]) -> None:
        self._work.put(functools.partial(self._answer, question_id, step))

    def _answer(self, question_id: int, step: Callable[[], object]) -> None:
        try:
            answer = Answer(question_id, step(), None)
        except LoadError as error:
            answer = Answer(question_id, None, str(error))
        except BaseException as error:
            answer = Answer(question_id, None, f"{describe(error)}\n{model_traceback(error)}")
        self._outbox.send(answer)

    def _run(self, tasks: list[RequestTask]) -> None:
        began, placing = monotonic(), 0.0
        runnable = []
        for task in tasks:
            # A sequence model may tell sequences apart by their place, so none may drop out.
            skipped = task.is_cancelled() and not self._has_sequences
            if refusal := _CANCELLED if skipped else task.refusal:
                task.respond(None, error=refusal, flush=False)
            else:
                runnable.append(task)
        if (merging := self._runtime.merging) is not Merging.NEVER:
            for group in partition(runnable, merging):
                placing += self._execute([MergedTask(group, self._instance, self.context)], group)
        elif runnable:
            placing = self._execute(runnable, runnable)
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
                task.place_inputs(self._runtime.place)
            placed = monotonic()
            for request in requests:
                if not request.began:  # or it was rescheduled, and its time runs on
                    request.began, request.placed = began, placed
            self._runtime.execute(tasks)
        except BaseException as error:
            self._fail(tasks, error)
        return placed - began

    def _fail(self, tasks: Sequence[Task], error: BaseException) -> None:
        call_ids = [call_id for task in tasks for call_id in task.call_ids]
        text = f"a batch failed:\n{model_traceback(error)}"
        self.context.services.log(logging.ERROR, text, call_ids)
        failure = batch_failure(self._instance.name, error)
        for task in tasks:
            task.respond(None, error=failure, flush=False)


def _plain(value: Any) -> Any:
    """Lets a model write numpy numbers and arrays into its config."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a config cannot hold a {type(value).__name__}")
