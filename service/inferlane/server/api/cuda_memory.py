"""CUDA shared memory. The front end has no CUDA context, so a worker opens it and copies."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

from inferlane.core.errors import Code, InferenceError, LoadError, invalid
from inferlane.core.request import Handle, Tensor
from inferlane.ipc import messages as m
from inferlane.server.pool.buffers import DeviceHandle
from inferlane.server.pool.worker import Worker

_ANSWER_SECONDS = 120  # the first region of a GPU waits for its worker to import torch


class RegisteredCudaRegion:
    """It stays open while a request refers to it, even if it is unregistered."""

    def __init__(
        self, name: str, wire: m.CudaRegion, worker: Worker, on_drop: Callable[[], object]
    ) -> None:
        self.status = {"name": name, "device_id": wire.device_id, "byte_size": wire.byte_size}
        self.name = name
        self.byte_size = wire.byte_size
        self.wire = wire
        self.worker = worker
        self._on_drop = on_drop

    def __del__(self) -> None:
        self._on_drop()


class CudaSlice(DeviceHandle):
    """A checked part of a region. As an input it is read when its model is about to run."""

    def __init__(self, region: RegisteredCudaRegion, offset: int, nbytes: int) -> None:
        self.nbytes = nbytes
        self.gpu = region.wire.device_id
        self.has_ipc = region.worker.has_ipc
        self.name = region.name
        self._region = region
        self._offset = offset

    def view(self) -> memoryview:
        raise invalid(
            f"this model cannot take that input from the CUDA shared memory region '{self.name}'; "
            "send it in the request or in system shared memory"
        )

    async def fetch(self, gpu: int | None) -> bytes | Handle:
        try:
            payloads = self._region.worker.connect().payloads
            where = (self._region.wire[:], self._offset, self.nbytes, gpu)
            return await payloads.ask_for_copy(self.nbytes, m.ReadRegion, *where)
        except LoadError as error:
            raise self._failure("read", error) from None

    async def write(self, tensor: Tensor) -> None:
        try:
            connection = self._region.worker.connect()
            flat = Tensor(tensor.name, "UINT8", (tensor.nbytes,), tensor.data)
            [wire] = connection.payloads.pack([flat], self.gpu)
            await connection.ask(m.WriteRegion, self._region.wire[:], self._offset, wire)
        except LoadError as error:
            raise self._failure("write to", error) from None

    def _failure(self, verb: str, error: LoadError) -> InferenceError:
        problem = f"cannot {verb} CUDA shared memory region '{self.name}': {error}"
        return InferenceError(Code.UNAVAILABLE, problem)


class CudaMemory:
    """Opens regions, in one worker for each GPU that has any."""

    def __init__(self, gpus: int, new_worker: Callable[[str], Worker]) -> None:
        self.gpus = gpus
        self._new_worker = new_worker
        self._workers: dict[int, Worker] = {}
        self._ids = itertools.count(1)
        self._closing: set[asyncio.Task[None]] = set()

    async def open(
        self, name: str, handle: bytes, device_id: int, byte_size: int
    ) -> RegisteredCudaRegion:
        """Raises InferenceError."""
        refusal = f"failed to register CUDA shared memory region '{name}'"
        if not self.gpus:
            raise invalid(f"{refusal}: the server has no GPU; use system shared memory")
        if not 0 <= device_id < self.gpus:
            raise invalid(f"{refusal}: device_id must be 0 to {self.gpus - 1}, got {device_id}")
        if len(handle) != m.IPC_HANDLE_BYTES:
            raise invalid(
                f"{refusal}: raw_handle must have {m.IPC_HANDLE_BYTES} bytes, got {len(handle)}"
            )
        if byte_size < 0:
            raise invalid(f"{refusal}: byte_size must not be negative, got {byte_size}")
        if device_id not in self._workers:
            self._workers[device_id] = self._new_worker(f"CUDA shared memory {device_id}")
        worker, loop = self._workers[device_id], asyncio.get_running_loop()
        wire = m.CudaRegion(next(self._ids), device_id, handle, byte_size)
        # A task of its own, so that the region is closed after this even if the client leaves.
        opening = asyncio.create_task(_ask(worker, m.OpenRegion, wire[:]))

        def close_soon() -> None:  # the garbage collector runs on whichever thread it likes
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._close, worker, wire.id, opening)

        region = RegisteredCudaRegion(name, wire, worker, close_soon)
        if problem := await asyncio.shield(opening):
            del region  # or the traceback would keep it
            raise invalid(f"{refusal}: {problem}")
        return region

    async def closed(self) -> None:
        """Wait until the regions that were dropped are closed, so that clients may free them."""
        await asyncio.sleep(0)
        if self._closing:
            await asyncio.wait(self._closing)

    def _close(self, worker: Worker, region_id: int, opening: asyncio.Task[str]) -> None:
        async def close() -> None:
            await opening
            if worker.is_running:
                await _ask(worker, m.CloseRegion, region_id)

        self._closing.add(task := asyncio.create_task(close()))
        task.add_done_callback(self._closing.discard)


async def _ask(worker: Worker, kind: Callable[..., m.Message], *fields: Any) -> str:
    """What went wrong, if anything did."""
    try:
        connection = worker.connect()
        async with asyncio.timeout(_ANSWER_SECONDS):
            await connection.ask(kind, *fields)
    except TimeoutError:
        problem = f"gave no answer in {_ANSWER_SECONDS} s"
        connection.kill(problem)  # its successor opens the other regions again
        return f"the worker {problem}"
    except LoadError as error:
        return str(error)
    return ""
