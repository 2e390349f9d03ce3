"""The connection to one worker process, from its start to its death."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Hashable
from typing import Any, get_args

from inferlane.core.errors import LoadError
from inferlane.ipc import messages as m
from inferlane.ipc.launch import STACKS_SIGNAL
from inferlane.server.pool.buffers import Payloads, SharedMemory
from inferlane.server.pool.channel import Channel
from inferlane.server.pool.cuda_ipc import IpcAvailability
from inferlane.server.pool.forks import ForkListener
from inferlane.server.pool.interfaces import Lane, OpenPeer
from inferlane.server.pool.launch.process import Launcher, Process

# How long a worker may take to exit by itself, running its atexit hooks.
_EXIT_SECONDS = 3.0
_STACKS_SECONDS = 0.2
_FROM_LANE = frozenset(get_args(m.FromLane))


class WorkerConnection:
    """Hands each message to its lane, to the question that it answers, or to the worker's peer."""

    def __init__(
        self,
        worker: Hashable,
        label: str,
        launcher: Launcher,
        memory: SharedMemory | None,
        open_peer: OpenPeer,
        cuda_ipc: IpcAvailability | None,
    ) -> None:
        region = memory.new_region() if memory else None
        self.process = Process(
            launcher,
            label,
            arena_fd=memory.arena.fd if memory else None,
            region=region.number if region else 0,
            exporters_fd=cuda_ipc.fd if cuda_ipc else None,
            on_exit=self._on_exit,
        )
        self.channel = Channel(self.process.channel, self._handle, self._kill_soon)
        self.payloads = Payloads(self.channel, memory, region, cuda_ipc, self.ask)
        self._cuda_ipc = cuda_ipc
        self.lanes: dict[int, Lane] = {}
        self._peer = open_peer(self.channel, self.payloads, worker, self.lanes)
        self._forks = ForkListener(self.process.fork_socket, open_peer)
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._question_ids = itertools.count(1)
        self._cause = ""

    async def ask(self, kind: Callable[..., m.Message], *fields: object) -> Any:
        """Send a question and wait for its answer. Raises LoadError."""
        if self.process.exited.is_set():
            raise LoadError(f"the worker {self._cause}")
        question_id = next(self._question_ids)
        answer = self._questions[question_id] = asyncio.get_running_loop().create_future()
        self.channel.send(kind(question_id, *fields))
        try:
            return await answer
        finally:
            del self._questions[question_id]

    async def log_stacks(self) -> None:
        """The worker prints them at a signal, even if a model holds the interpreter."""
        self.process.send_signal(STACKS_SIGNAL)
        await asyncio.sleep(_STACKS_SECONDS)

    def kill(self, cause: str) -> None:
        self._cause = cause
        self.process.kill()

    async def close(self, *, at_once: bool) -> None:
        self.channel.close()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0 if at_once else _EXIT_SECONDS):
                    await self.process.exited.wait()
        finally:
            self.process.kill()
        await self.process.exited.wait()

    def _handle(self, message: Any) -> None:
        if type(message) in _FROM_LANE:  # a class pattern is slow, and most messages are these
            if lane := self.lanes.get(message.lane_id):
                lane.handle(message)
            elif isinstance(message, m.Reply):
                self.payloads.unpack(message.outputs or [])  # so that its buffers are released
            return
        match message:
            case m.Release():
                self.payloads.release(message.token)
            case m.Answer(question_id, value, error):
                if (answer := self._questions.get(question_id)) and not answer.done():
                    if error is None:
                        answer.set_result(value)
                    else:
                        answer.set_exception(LoadError(error))
            case m.IpcFailed(reason) if self._cuda_ipc:
                self._cuda_ipc.fail(reason)
            case m.Fatal(reason):
                self._cause = reason
            case _:
                self._peer.handle(message)

    def _kill_soon(self) -> None:
        # Usually the process is already exiting, and the delay lets it report its own status.
        asyncio.get_running_loop().call_later(0.5, self.process.kill)

    def _on_exit(self, cause: str) -> None:
        try:
            self.channel.drain()
        finally:
            self._cause = self._cause or cause
            self.channel.close()
            self._forks.close()
            self._peer.close()
            for answer in self._questions.values():
                if not answer.done():
                    answer.set_exception(LoadError(f"the worker {self._cause}"))
            loading = {lane.model for lane in self.lanes.values() if lane.is_loading}
            while self.lanes:
                self.lanes.pop(next(iter(self.lanes))).on_worker_exit(self._cause, loading)
            self.payloads.close()
