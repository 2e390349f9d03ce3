"""The real scheduler and pool, over workers that exist only here and move when told to."""

import asyncio
import contextlib
import functools
import io
import itertools
import logging
from collections import deque, namedtuple
from unittest import mock

from inferlane.core.request import RequestHeader
from inferlane.core.spec import Timeouts
from inferlane.core.statistics import Statistics
from inferlane.ipc import messages as m
from inferlane.ipc.arena import MIN_SHARED_BYTES, Allocator
from inferlane.server.bls.broker import Broker
from inferlane.server.pool import buffers, connection
from inferlane.server.pool.instance import Instance, Threads
from inferlane.server.pool.launch.process import Launcher
from inferlane.server.pool.supervisor import supervise
from inferlane.server.pool.worker import Worker
from inferlane.server.scheduling.dispatcher import Options
from inferlane.server.scheduling.model import ScheduledModel
from inferlane.server.scheduling.warmup import warm_up

TOLD = (2, "failed as told")
Sent = namedtuple("Sent", "call_id header inputs")


class CountingAllocator(Allocator):
    def __init__(self, arena, region):
        super().__init__(arena, region)
        self.live = set()

    def store(self, data):
        self.live.add(offset := super().store(data))
        return offset

    def free(self, offset, size):
        self.live.remove(offset)
        super().free(offset, size)


class SimulatedWorker:
    """Stands for a process and its channel. Y is X; NEW is OLD and the first byte of X."""

    def __init__(self, world, region, on_exit):
        self.channel, self.fork_socket = self, None
        self.closed, self.exited = False, asyncio.Event()
        self.allocator = CountingAllocator(world.memory.arena, region)
        self.batches, self.streams = deque(), []
        self._world, self._on_exit = world, on_exit
        self._cancelled, self._lent = set(), {}
        self._tokens = itertools.count(1)
        self._questions = []

    def connect(self, handle, on_end):
        self._say = handle
        return self

    def flush(self):
        """What is sent arrives when the test says so."""

    def send(self, message):
        match message:
            case _ if self.closed:
                pass
            case m.Run(_, requests):
                self.batches.append([Sent(i, RequestHeader(*h), x) for i, h, x, _ in requests])
            case m.Cancel(call_id):
                self._cancelled.add(call_id)
            case m.Release(token):
                self.allocator.free(*self._lent.pop(token))
            case m.Open():
                self._lane_id = message.lane_id
                self._spec = self._world.specs[message.instance["model"]]
                self._questions.append(message)
            case m.Initialize() | m.Finalize():
                self._questions.append(message)

    def send_from_finalizer(self, message, is_urgent=True):
        self.send(message)

    def is_busy(self):
        return not self.closed and bool(self._questions or self.batches or self.streams)

    def advance(self, fails=False):
        """One step of its work. `fails` makes that an error."""
        if self._questions:
            self._say(m.Answer(self._questions.pop(0).question_id, False, "no" if fails else None))
        elif self.batches:
            self._run(self.batches.popleft(), fails)
        else:
            self._reply(self.streams.pop(), fails, True)

    def drain(self):
        pass

    def close(self):
        if not self.closed:
            self.closed = True
            asyncio.get_running_loop().call_soon(self.kill)

    def kill(self):
        if not self.exited.is_set():
            self.closed = True
            self.exited.set()
            self._on_exit("was killed")

    def _run(self, batch, fails):
        assert sum(submit.inputs[0][2][0] for submit in batch) <= self._spec.max_batch_size
        for number, submit in enumerate(batch):
            if submit.header.id and submit.call_id not in self._cancelled:  # a filler has no id
                self._world.runs.append((self._spec.name, submit.header.id))
            self._reply(submit, fails and not number, not self._spec.decoupled)
            if self._spec.decoupled:
                self.streams.append(submit)
        self._say(m.Done(self._lane_id))

    def _reply(self, submit, fails, final):
        arena = self._world.memory.arena
        inputs = {
            name: (shape[0], data if isinstance(data, bytes) else bytes(arena.view(*data[:2])))
            for name, _, shape, data, _, _ in submit.inputs
        }
        rows, x = inputs["X"]
        values = {"Y": x, "NEW": inputs.get("OLD", (1, b""))[1] + x[:1]}
        values["HISTORY"] = values["NEW"]
        outputs = (
            None if fails else [self._offer(n, rows, values[n]) for n in submit.header.outputs]
        )
        error = TOLD if fails else None
        self._say(m.Reply(submit.call_id, outputs, None, error, final, (1,) * 4, self._lane_id))
        for _, _, _, data, _, _ in submit.inputs if final else ():
            if isinstance(data, tuple):
                self._say(m.Release(data[2]))

    def _offer(self, name, rows, data):
        shape = (rows, len(data) // rows)
        if len(data) >= MIN_SHARED_BYTES or name == "NEW":
            self._lent[token := next(self._tokens)] = (self.allocator.store(data), len(data))
            data = (*self._lent[token], token)
        return name, "UINT8", shape, data, False, ()


class World:
    """Time passes only in `wait`."""

    def __init__(self):
        with mock.patch.object(buffers, "Allocator", CountingAllocator):
            self.memory = buffers.SharedMemory.create()
        self.now = 1000.0
        self.specs, self.workers, self.instances, self.runs = {}, [], [], []
        self.models, self._supervisors = [], []
        self.errors = []  # that callbacks raised on the loop

    def run(self, main):
        def start(launcher, label, *, region, on_exit, **_):
            self.workers.append(SimulatedWorker(self, region, on_exit))
            return self.workers[-1]

        def clock():
            return self.now

        with contextlib.ExitStack() as exits:
            exits.enter_context(mock.patch("time.monotonic", clock))
            parts = {
                "Process": start,
                "Channel": SimulatedWorker.connect,
                "ForkListener": lambda *_: io.BytesIO(),
            }
            exits.enter_context(mock.patch.multiple(connection, **parts))
            logging.disable(logging.ERROR)
            exits.callback(logging.disable, logging.NOTSET)
            runner = exits.enter_context(asyncio.Runner())
            runner.get_loop().set_exception_handler(lambda _, context: self.errors.append(context))
            runner.run(main)
        assert not self.errors

    async def load(self, spec):
        self.specs[spec.name] = spec
        open_peer = Broker(None).open_session
        instances = [
            Instance(
                spec,
                each,
                Worker("", Launcher(), self.memory, open_peer),
                Threads(1, False),
                Timeouts(),
            )
            for each in spec.instances
        ]
        model = ScheduledModel(spec, instances, Statistics(), Options(True, 60, lambda: None))
        for instance in instances:
            for step in (instance.open(), instance.initialize(spec)):
                asking = asyncio.create_task(step)
                await asyncio.sleep(0)
                self.workers[-1].advance()
                await asking
            instance.mark_up()
            supervisor = supervise(instance, functools.partial(warm_up, ()), model.statistics)
            self._supervisors.append(asyncio.create_task(supervisor))
        self.instances += instances
        self.models.append(model)
        return model

    async def wait(self, seconds=0.0):
        self.now += seconds
        for _ in range(6):
            await asyncio.sleep(0)

    async def settle(self):
        """Let every worker finish, and every timer fire."""
        quiet = 0
        while quiet < 3:
            busy = [worker for worker in self.workers if worker.is_busy()]
            for worker in busy:
                worker.advance()
            quiet = 0 if busy else quiet + 1
            await self.wait(0 if busy else 100)

    def live_buffers(self):
        living = [worker.allocator for worker in self.workers if not worker.closed]
        return sum(len(allocator.live) for allocator in (self.memory._allocator, *living))
