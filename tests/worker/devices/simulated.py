"""A device that is as unhelpful as CUDA is allowed to be.

It puts work off until the host has gone quiet, then runs its streams in a seeded random order.
New memory is poison, and so is freed memory as soon as the stream that allocated it could reuse
it. Its memory is the host's, so a kernel is a Python function over numpy views.
"""

import contextlib
import random
import threading
import time
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from inferlane.core.arrays import DeviceArray, HostArray, as_bytes, view_memory

POISON = 0xFF  # NaN in every float type
_QUIET_SECONDS = 0.01

_thread = threading.local()


def current_device():
    """As on CUDA, each thread has its own, and starts on the first."""
    return getattr(_thread, "device_id", 0)


class DeviceFault(RuntimeError):
    """Like an illegal address: nothing on the device works after it."""


def host_view(array):
    """The array's memory, without the reference that would keep it from being freed."""
    return view_memory(array.address, array.datatype, array.shape, None)


@dataclass
class Event:
    device: "Device"
    time: float | None = None  # on the device's own clock, once it has happened
    is_awaited: bool = False  # by the host or by a stream

    def synchronize(self):
        with self.device.changed:
            self.is_awaited = True
            self.device.changed.notify_all()
            self.device.changed.wait_for(lambda: self.time is not None or self.device.fault)
        self.device.check()


@dataclass
class Operation:
    kind: str
    run: object = None
    event: Event | None = None
    queued_at: float = 0.0


@dataclass(eq=False)
class Stream:
    device: "Device"
    handle: int
    clock: float = 0.0
    queue: deque = field(default_factory=deque)

    def record(self):
        event = Event(self.device)
        self.device.enqueue(self, Operation("record", event=event))
        return event

    def wait(self, event):
        event.is_awaited = True
        self.device.enqueue(self, Operation("wait", event=event))

    def copy(self, target, source):
        assert target.nbytes == source.nbytes
        for side in (target, source):
            assert isinstance(side, DeviceArray) or self.device.is_pinned(side), "not pinned"
        kind = "upload" if isinstance(source, HostArray) else "copy"
        kind = "download" if isinstance(target, HostArray) else kind
        to, origin = as_bytes(host_view(target)), as_bytes(host_view(source))
        self.device.enqueue(self, Operation(kind, lambda: np.copyto(to, origin)))

    def launch(self, kernel):
        self.device.enqueue(self, Operation("kernel", kernel))

    def stall(self):
        """Like a very slow kernel: what follows runs only once something waits for it."""
        self.device.enqueue(self, Operation("stall"))

    def can_run(self):
        head = self.queue[0]
        if head.kind == "stall":
            return any(op.kind == "record" and op.event.is_awaited for op in list(self.queue))
        return head.kind != "wait" or head.event.time is not None

    @contextlib.contextmanager
    def activate(self):
        previous, self.device.local.stream = self.device.current_stream(), self
        previous_device, _thread.device_id = current_device(), self.device.id
        try:
            yield
        finally:
            self.device.local.stream, _thread.device_id = previous, previous_device


class _Allocation:
    def __init__(self, stream, memory):
        self._stream = stream
        self._memory = memory

    def __del__(self):
        self._stream.device.free(self._stream, self._memory)


class Device:
    def __init__(self, device_id, seed, hold_for_kernels=0):
        self.id = device_id
        self.changed = threading.Condition()
        self.local = threading.local()
        self.fault = None
        self.queued = Counter()
        self.timeline = []  # (kind, stream, start, end); each copy and kernel takes one tick
        self.live_allocations = 0
        self.live_bytes = 0
        self.cached_bytes = 0  # freed, but kept from other processes until it is released
        self.pinned = []
        self._random = random.Random(seed)
        self._hold_for_kernels = hold_for_kernels
        self._memory = []  # never returned to the host, so that a late access finds poison
        self._streams = {}
        self._now = 0.0
        self._last_queued = 0.0
        self._default = self.new_stream()
        threading.Thread(target=self._work, daemon=True).start()

    def new_stream(self):
        with self.changed:
            handle = len(self._streams) + 1
            return self._streams.setdefault(handle, Stream(self, handle))

    def current_stream(self):
        return getattr(self.local, "stream", self._default)

    def stream_for(self, handle):
        return self._streams[handle]

    def make_current(self):
        _thread.device_id = self.id

    def synchronize(self):
        with self.changed:
            events = [stream.record() for stream in list(self._streams.values()) if stream.queue]
        for event in events:
            event.synchronize()

    def allocate(self, datatype, shape, stream):
        self.check()
        array = DeviceArray(datatype, shape, 0, self.id, None)
        memory = np.full(array.nbytes, POISON, np.uint8)
        with self.changed:
            self._memory.append(memory)
            self.live_allocations += 1
            self.live_bytes += memory.size
        array.address, array.owner = memory.ctypes.data, _Allocation(stream, memory)
        return array

    def allocate_pinned(self, size):
        self.pinned.append(np.full(size, POISON, np.uint8))
        return self.pinned[-1]

    def is_pinned(self, array):
        return any(0 <= array.address - block.ctypes.data < block.size for block in self.pinned)

    def free(self, stream, memory):
        with self.changed:
            self.live_allocations -= 1
            self.live_bytes -= memory.size
            self.cached_bytes += memory.size
            stream.queue.append(Operation("free", lambda: memory.fill(POISON)))
            self.changed.notify_all()

    def check(self):
        if self.fault:
            raise DeviceFault(self.fault)

    def enqueue(self, stream, operation):
        self.check()
        with self.changed:
            operation.queued_at = self._now
            stream.queue.append(operation)
            self.queued[operation.kind] += 1
            self._last_queued = time.monotonic()
            self.changed.notify_all()

    def _runnable(self):
        if self.fault:
            return []
        streams = [s for s in list(self._streams.values()) if s.queue and s.can_run()]
        if self.queued["kernel"] < self._hold_for_kernels:  # a load still waits for an idle stream
            return [s for s in streams if s.queue[0].kind == "record"]
        return streams

    def _work(self):
        while True:
            with self.changed:
                stream = self._random.choice(self.changed.wait_for(self._runnable))
                quiet_for = time.monotonic() - self._last_queued
                if quiet_for >= _QUIET_SECONDS:
                    self._run(stream, stream.queue.popleft())
                    self.changed.notify_all()
            # Also lets the host act on each step before the next, as it could on a real device.
            time.sleep(max(_QUIET_SECONDS - quiet_for, 1e-4))

    def _run(self, stream, operation):
        stream.clock = max(stream.clock, operation.queued_at)
        if operation.kind == "record":
            operation.event.time = stream.clock
        elif operation.kind == "wait":
            stream.clock = max(stream.clock, operation.event.time)
        elif operation.kind != "stall":
            try:
                operation.run()
            except DeviceFault as fault:
                self.fault = str(fault)
            if operation.kind != "free":
                self.timeline.append(
                    (operation.kind, stream.handle, stream.clock, stream.clock + 1)
                )
                stream.clock += 1
                self._now = max(self._now, stream.clock)


class Platform:
    def __init__(self, seed=0, hold_for_kernels=0):
        self._settings = (seed, hold_for_kernels)
        self._lock = threading.Lock()
        self.devices = {}

    def open(self, device_id):
        with self._lock:
            if device_id not in self.devices:
                self.devices[device_id] = Device(device_id, *self._settings)
            return self.devices[device_id]

    def fault(self):
        return next((device.fault for device in self.devices.values() if device.fault), None)

    def release_memory(self):
        for device in list(self.devices.values()):
            with device.changed:
                device.cached_bytes = 0
