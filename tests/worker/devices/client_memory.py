"""A client's CUDA shared memory: tritonclient's own on CUDA, and a simulated one."""

import base64
import contextlib
import itertools

import numpy as np

from tests.support.transports import Transport
from tests.worker.devices.simulated_ipc import Memory

GRPC = Transport("grpc")

_numbers = itertools.count()


class _Simulated:
    def __init__(self, name, size):
        self._memory = Memory.create(size)
        self.handle = base64.b64encode(self._memory.handle)

    def write(self, data):
        self._memory.map[: len(data)] = data

    def read(self):
        return self._memory.map[:]

    def free(self):
        del self._memory


class _Cuda:
    def __init__(self, name, size):
        from tritonclient.utils import cuda_shared_memory

        self._library, self._size = cuda_shared_memory, size
        self._memory = cuda_shared_memory.create_shared_memory_region(name, size, 0)
        self.handle = cuda_shared_memory.get_raw_handle(self._memory)

    def write(self, data):
        self._library.set_shared_memory_region(self._memory, [np.frombuffer(data, np.uint8)])

    def read(self):
        return self._library.get_contents_as_numpy(self._memory, np.uint8, [self._size]).tobytes()

    def free(self):
        self._library.destroy_shared_memory_region(self._memory)
        del self._memory


@contextlib.contextmanager
def region(client, kind, size):
    """Registered, full of zeros, and under a `name` of its own."""
    name = f"region-{next(_numbers)}"
    memory = (_Cuda if kind == "cuda" else _Simulated)(name, size)
    memory.name = name
    try:
        memory.write(bytes(size))
        client.register_cuda_shared_memory(name, memory.handle, 0, size)
        yield memory
    finally:
        client.unregister_cuda_shared_memory(name)
        memory.free()


def in_and_out(memory, x, transport=GRPC):
    """Puts X at the start of the region, and gives a request's arguments that put Y after it."""
    memory.write(x.tobytes())
    return {
        "inputs": [transport.shared_input("X", list(x.shape), memory.name, x.nbytes)],
        "outputs": [transport.shared_output("Y", memory.name, x.nbytes, x.nbytes)],
    }


def output(memory, x):
    return np.frombuffer(memory.read()[x.nbytes : 2 * x.nbytes], x.dtype).reshape(x.shape)
