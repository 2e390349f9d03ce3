"""Makes a worker's CUDA as unhelpful as the simulated device, so that a missing guard shows.

A copy may be late, and new or freed memory is poison. All of it is what CUDA is allowed to do.
"""

import random

import torch

from inferlane.worker.devices.staging import Staging
from tests.worker.devices.simulated import POISON

_LATE_CYCLES = 20_000_000  # later than a test model's kernel


class _Allocation:
    def __init__(self, memory, stream):
        self._memory = memory.fill_(POISON)
        self._stream = stream

    def __del__(self):
        size = self._memory.numel()
        del self._memory
        with self._stream.activate():  # the allocator is likely to hand out the same block
            torch.full((size,), POISON, dtype=torch.uint8, device="cuda")


def install(cuda):
    copy, allocate, give_back = cuda.CudaStream.copy, cuda.CudaDevice.allocate, Staging.give_back
    chance = random.Random(0)

    def copy_early_or_late(stream, target, source):
        with stream.activate():
            torch.cuda._sleep(chance.choice((1, _LATE_CYCLES)))
        copy(stream, target, source)

    def allocate_poison(device, datatype, shape, stream):
        array = allocate(device, datatype, shape, stream)
        with stream.activate():
            array.owner = _Allocation(array.owner, stream)
        return array

    def poison_and_give_back(staging, buffer):
        buffer.fill(POISON)
        give_back(staging, buffer)

    cuda.CudaStream.copy = copy_early_or_late
    cuda.CudaDevice.allocate = allocate_poison
    Staging.give_back = poison_and_give_back
