"""The conversation with one worker process, from its start to its death."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from inferlane.core.errors import LoadError
from inferlane.core.request import Response
from inferlane.ipc import messages as m
from inferlane.ipc.launch import STACKS_SIGNAL
from inferlane.pool.bls import Callers
from inferlane.pool.buffers import Payloads
from inferlane.pool.channel import Channel
from inferlane.pool.door import Door
from inferlane.pool.facilities import Facilities
from inferlane.pool.job import Job
from inferlane.pool.output import log_for_model
from inferlane.pool.process import Launcher, Process

if TYPE_CHECKING:
    from inferlane.pool.lane import Lane

# How long a worker may take to leave by itself, running its atexit hooks.
_EXIT_SECONDS = 3.0
_STACKS_SECONDS = 0.2


class Link:
    def __init__(
        self,
        facilities: Facilities,
        worker: Hashable,
        label: str,
        launcher: Launcher,
        *,
        shared: bool,
    ) -> None:
        memory = facilities.memory
        region = memory.new_region() if memory else None
        self.process = Process(
            launcher,
            label,
            arena_fd=memory.arena.fd if memory else None,
            region=region.number if region else 0,
            shared=shared,
            on_exit=self._on_exit,
        )
        self.channel = Channel(self.process.channel, self._handle, self._kill_soon)
        self.lanes: dict[int, Lane] = {}
        self._payloads = Payloads(self.channel, memory, region)
        self._callers = Callers(self.channel, self._payloads, facilities, worker)
        self._door = Door(self.process.door, facilities)
        self._jobs: dict[int, tuple[Job, Lane]] = {}
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._question_ids = itertools.count(1)
        self._catalog = facilities.catalog
        self._deferred: set[asyncio.Task[None]] = set()
        self._cause = ""
        facilities.verbose.subscribe(self.channel)

    async def ask(self, question: Callable[[int], m.Message]) -> Any:
        """The answer to a question that is built from its number. Raises LoadError."""
        if self.process.exited.is_set():
            raise LoadError(f"the worker {self._cause}")
        question_id = next(self._question_ids)
        answer = self._questions[question_id] = asyncio.get_running_loop().create_future()
        self.channel.send(question(question_id))
        try:
            return await answer
        finally:
            del self._questions[question_id]

    def submit(self, job: Job, lane: "Lane") -> None:
        """Raises InferenceError if the job's inputs cannot be brought to this worker."""
        request = job.request
        self.channel.send(
            m.Submit(
                job.id,
                request.id,
                self._payloads.pack(request.inputs),
                request.outputs,
                request.parameters,
                request.correlation_id,
                request.flags,
                request.timeout_us,
                request.keep,
                request.headers,
                job.arrived,
            )
        )
        job.channel = self.channel
        self._jobs[job.id] = (job, lane)
        lane.jobs.add(job)

    def take_back(self, job_id: int) -> Job:
        job, lane = self._jobs.pop(job_id)
        lane.jobs.discard(job)
        job.channel = job.batch = None
        return job

    def end_stuck(self, cause: str) -> None:
        """The worker prints its stacks at the signal, even if a model holds the interpreter."""
        self._cause = cause
        self.process.send_signal(STACKS_SIGNAL)
        asyncio.get_running_loop().call_later(_STACKS_SECONDS, self.process.kill)

    async def close(self) -> None:
        self.channel.close()
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.process.exited.wait(), _EXIT_SECONDS)
        finally:
            self.process.kill()
        await self.process.exited.wait()

    def _handle(self, message: m.Message) -> None:
        match message:
            case m.Reply():
                self._on_reply(message)
            case m.Done():
                if lane := self.lanes.get(message.lane_id):
                    lane.on_done(message)
            case m.Invoke():
                self._on_invoke(message)
            case m.Release(token):
                self._payloads.release(token)
            case m.Retry(call_ids):
                if jobs := [self.take_back(i) for i in call_ids if i in self._jobs]:
                    jobs[0].owner.run_again(jobs)
            case m.Reschedule(call_id):
                if call_id in self._jobs:
                    self._jobs[call_id][0].rescheduled = True
            case m.Answer(question_id, value, error):
                if (answer := self._questions.get(question_id)) and not answer.done():
                    if error is None:
                        answer.set_result(value)
                    else:
                        answer.set_exception(LoadError(error))
            case m.Log(model, level, text, call_ids):
                requests = [self._jobs[i][0].request for i in call_ids if i in self._jobs]
                log_for_model(model, level, text, requests)
            case m.Fatal(reason):
                self._cause = reason
            case _:
                self._callers.handle(message)

    def _on_reply(self, reply: m.Reply) -> None:
        call_id, wire_outputs, parameters, error, final, times = reply
        outputs = None if wire_outputs is None else self._payloads.unpack(wire_outputs)
        if call_id not in self._jobs:  # its lane has been stopped
            return
        job = self.take_back(call_id) if final else self._jobs[call_id][0]
        job.times = times
        job.owner.on_response(job, Response(outputs, parameters, m.read_error(error), final))
        if not final:
            job.responses += 1
            job.acknowledge(m.window_cost(wire_outputs))

    def _on_invoke(self, invoke: m.Invoke) -> None:
        lane = None if invoke.lane_id is None else self.lanes.get(invoke.lane_id)
        if lane is None:
            self._callers.invoke(invoke)
            return
        if invoke.parents is None:
            parents = lane.jobs_of_unknown_thread()
        else:
            parents = [self._jobs[job_id][0] for job_id in invoke.parents if job_id in self._jobs]
        waiter = lane.batches[0] if invoke.holds_lane and lane.batches else None
        if lane.warming:
            # Models load side by side, so the one that a warm-up calls may not be there yet.
            start = functools.partial(self._callers.invoke, invoke, parents, waiter)
            task = asyncio.create_task(self._once_loaded(lane, invoke.model, start))
            self._deferred.add(task)
            task.add_done_callback(self._deferred.discard)
        else:
            self._callers.invoke(invoke, parents, waiter)

    async def _once_loaded(self, lane: "Lane", model: str, start: Callable[[], None]) -> None:
        await self._catalog.wait_until_loaded(model, lane.spec.name)
        start()

    def _kill_soon(self) -> None:
        # Usually the process is exiting, and the wait keeps its true status.
        asyncio.get_running_loop().call_later(0.5, self.process.kill)

    def _on_exit(self, cause: str) -> None:
        try:
            self.channel.drain()
        finally:
            self._cause = self._cause or cause
            self.channel.close()
            self._door.close()
            self._callers.close()
            for task in self._deferred:
                task.cancel()
            for answer in self._questions.values():
                if not answer.done():
                    answer.set_exception(LoadError(f"the worker {self._cause}"))
            lanes, self.lanes = list(self.lanes.values()), {}
            loading = {lane.spec.name for lane in lanes if lane.loading}
            for lane in lanes:
                lane.lost_among_others = lane.loading and len(loading) > 1
                lane.on_lost(self, self._cause)
            self._payloads.close()
