"""CUDA IPC for the simulated device, across real processes.

Memory and events are anonymous files, and a handle names the exporter's descriptor. As on CUDA, a
process cannot open its own handle, nor that of a dead one. When an exporter dies, its memory loses
its contents and its pending events never pass.

A test causes trouble by making a file in the folder that `install` is given:

    no_export      handles cannot be made
    no_open        events cannot be opened
    no_memory      the GPU has no room for more exportable memory
    no_download    there is no pinned memory for a download
    slow_close     closing memory takes a while
    die_when_read  the next exporter dies just as a reader queues its copy
"""

import contextlib
import mmap
import os
import select
import signal
import struct
import threading
import time
import weakref
from pathlib import Path

import numpy as np

from inferlane.core.arrays import DeviceArray
from inferlane.worker.devices.transfers import Transfers
from tests.worker.devices import simulated

NAME = "simulated-ipc"
_HANDLE = struct.Struct("<ii16s40x")  # the process, its descriptor and a number used once

_opened = weakref.WeakSet()


class Memory:
    """Unmapped when it is dropped."""

    def __init__(self, fd, pid):
        self.pid = pid
        self.map = mmap.mmap(fd, 0)
        self.bytes = np.frombuffer(self.map, np.uint8)

    @classmethod
    def create(cls, size):
        nonce = os.urandom(16)
        fd = os.memfd_create(f"{NAME}-{os.getpid()}-{nonce.hex()}")
        os.ftruncate(fd, size)
        memory = cls(fd, os.getpid())
        memory.handle = _HANDLE.pack(os.getpid(), fd, nonce)
        weakref.finalize(memory, os.close, fd)
        return memory

    @classmethod
    def open(cls, handle):
        pid, fd, nonce = _HANDLE.unpack(handle)
        if pid == os.getpid():
            raise RuntimeError("CUDA_ERROR_INVALID_CONTEXT")
        path = f"/proc/{pid}/fd/{fd}"
        with contextlib.suppress(OSError):
            if f"{NAME}-{pid}-{nonce.hex()}" in os.readlink(path):
                with open(path, "r+b") as file:
                    return cls(file.fileno(), pid)
        raise RuntimeError("CUDA_ERROR_INVALID_HANDLE")


def _lose_at_death(pid, memory):
    with contextlib.suppress(ProcessLookupError):
        select.select([exporter := os.pidfd_open(pid)], [], [])
        os.close(exporter)
    if memory := memory():
        memory.map.madvise(mmap.MADV_REMOVE)


class Event:
    def __init__(self, memory):
        self._memory = memory
        self._counts = memory.bytes.view(np.int64)  # of the records that are queued, and passed

    def record(self, stream):
        self._counts[0] += 1
        count = self._counts[0]
        passing = simulated.Operation("signal", lambda: self._counts.put(1, count))
        stream.device.enqueue(stream, passing)

    def query(self):
        return self._counts[0] == self._counts[1]


class Ipc:
    def __init__(self, device, troubles=None):
        self._device = device
        self._troubles = troubles

    def allocate(self, size):
        self._refuse("no_export", RuntimeError, "CUDA_ERROR_NOT_SUPPORTED")
        self._refuse("no_memory", MemoryError, "CUDA_ERROR_OUT_OF_MEMORY")
        memory = Memory.create(size)
        return self._array(memory), memory.handle

    def open_memory(self, handle):
        self._device.check()
        _opened.add(memory := Memory.open(handle))
        arguments = (memory.pid, weakref.ref(memory))
        threading.Thread(target=_lose_at_death, args=arguments, daemon=True).start()
        return self._array(memory)

    def new_event(self):
        memory = Memory.create(16)
        return Event(memory), memory.handle

    def open_event(self, handle):
        self._refuse("no_open", RuntimeError, "CUDA_ERROR_MAP_FAILED")
        return Event(Memory.open(handle))

    def _array(self, memory):
        address = memory.bytes.ctypes.data
        return DeviceArray("UINT8", memory.bytes.shape, address, self._device.id, memory)

    def _refuse(self, trouble, kind, text):
        if self._troubles and Path(self._troubles, trouble).exists():
            raise kind(text)


def install(troubles):
    copy, download = simulated.Stream.copy, Transfers.download

    def download_if_there_is_room(transfers, arrays):
        if Path(troubles, "no_download").exists():
            raise MemoryError("no pinned memory")
        return download(transfers, arrays)

    def copy_from_a_dying_exporter(stream, target, source):
        memory = getattr(source, "owner", None)
        if isinstance(memory, Memory) and memory in _opened:
            with contextlib.suppress(FileNotFoundError):
                Path(troubles, "die_when_read").unlink()
                os.kill(memory.pid, signal.SIGKILL)
                _lose_at_death(memory.pid, lambda: memory)
        copy(stream, target, source)

    def close_slowly(memory):
        if Path(troubles, "slow_close").exists():
            time.sleep(0.2)

    simulated.Device.open_ipc = lambda device: Ipc(device, troubles)
    if troubles:
        simulated.Stream.copy = copy_from_a_dying_exporter
        Memory.__del__ = close_slowly
        Transfers.download = download_if_there_is_room
