"""The front end's copies from GPUs, when a worker ends or hangs at the worst moment."""

import asyncio
import socket
import sys

import pytest

from inferlane.core.errors import InferenceError
from inferlane.ipc import messages as m
from inferlane.ipc.arena import MIN_SHARED_BYTES, Allocator
from inferlane.server.api import cuda_memory
from inferlane.server.bls.broker import Broker
from inferlane.server.pool.buffers import Payloads, SharedMemory
from inferlane.server.pool.channel import Channel
from inferlane.server.pool.launch.process import Launcher
from inferlane.server.pool.worker import Worker
from tests.support.server import PATIENCE


@pytest.mark.skipif(sys.platform != "linux", reason="needs the arena")
def test_a_download_is_not_read_from_the_erased_memory_of_a_dead_worker():
    data = b"x" * MIN_SHARED_BYTES

    async def download(*, dies):
        async def ask(kind, token):
            offset = allocator.store(data)
            if dies:  # in the turn of the loop in which its answer is read
                channel.close()
                payloads.close()
            return (offset, len(data), 2)

        memory, (ours, theirs) = SharedMemory.create(), socket.socketpair()
        channel = Channel(ours, pytest.fail, pytest.fail)
        payloads = Payloads(channel, memory, region := memory.new_region(), None, ask)
        allocator = Allocator(memory.arena, region.number)
        del region
        payload = m.OnDevice(token=1, nbytes=len(data), export=(1, 0, b"", 0, b""))
        [tensor] = payloads.unpack([("Y", "UINT8", (len(data),), payload, False, ())])
        with theirs:
            try:
                return bytes((await tensor.data.fetch(None)).view())
            finally:
                channel.close()

    assert asyncio.run(download(dies=False)) == data
    with pytest.raises(InferenceError, match="lost with the worker that held it"):
        asyncio.run(download(dies=True))


def test_a_hung_worker_of_cuda_regions_is_killed_and_holds_up_no_unregistering(monkeypatch):
    monkeypatch.setattr(cuda_memory, "_ANSWER_SECONDS", 0.05)

    async def register():
        hangs = Launcher((sys.executable, "-S", "-c", "import time; time.sleep(600)"))
        worker = Worker("regions", hangs, None, Broker(None).open_session)
        memory, process = cuda_memory.CudaMemory(1, lambda _: worker), worker.connect().process
        try:
            with pytest.raises(InferenceError, match="no answer in"):
                await memory.open("region", bytes(m.IPC_HANDLE_BYTES), 0, 8)
            async with asyncio.timeout(PATIENCE):
                await memory.closed()
                await process.exited.wait()
        finally:
            await worker.kill()

    asyncio.run(register())
