"""CUDA graphs, through torch.

`torch.cuda.graph` is not used. It synchronises the whole device and empties the allocator's
cache, which would stall every lane, and it does not clean up after a capture that fails.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator

import torch

from inferlane.worker.devices.base import Stream
from inferlane.worker.devices.cuda import CudaStream, capture_lock
from inferlane.worker.devices.graphs import Graph, Outputs

_CU_STREAM_NON_BLOCKING = 1

_broken: list[torch.cuda.CUDAGraph] = []  # torch's allocators may still point to these


class CudaGraphPool:
    def __init__(self, device_id: int) -> None:
        self._device_id = device_id
        self._id = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, work: Callable[[Stream], Outputs]) -> Graph:
        with capture_lock:  # torch also allows only one capture in a process
            stream = CudaStream(_capture_stream(self._device_id))
            graph = torch.cuda.CUDAGraph()
            with stream.activate():
                try:
                    with _spare_generator(self._device_id):
                        # In the default mode, another lane's wait for an event would be an error.
                        graph.capture_begin(self._id, capture_error_mode="thread_local")
                    outputs = work(stream)
                except BaseException:
                    with contextlib.suppress(RuntimeError):  # the first error names the cause
                        self._end(graph)
                    raise
                self._end(graph)
        return Graph(graph.replay, outputs)

    def reserved_bytes(self) -> int:
        segments = torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
        return sum(s["total_size"] for s in segments if tuple(s["segment_pool_id"]) == self._id)

    def close(self) -> None:
        with capture_lock, torch.cuda.device(self._device_id):
            while self._graphs:
                self._graphs.pop().reset()

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            _broken.append(graph)
            # An allocator that believes a capture to be under way never gives memory back.
            with contextlib.suppress(RuntimeError):  # torch has told it already
                torch._C._cuda_endAllocateToPool(self._device_id, self._id)
                torch._C._cuda_releasePool(self._device_id, self._id)
            raise
        self._graphs.append(graph)


@functools.cache
def _capture_stream(device_id: int) -> torch.cuda.Stream:
    """torch hands each of its streams to several users, whose work would be captured too.

    The calling thread has run the model on this device, so the device's context is current.
    """
    handle = ctypes.c_void_p()
    create = ctypes.CDLL("libcuda.so.1").cuStreamCreate
    if status := create(ctypes.byref(handle), _CU_STREAM_NON_BLOCKING):
        raise RuntimeError(f"cuStreamCreate failed with CUDA error {status}")
    return torch.cuda.ExternalStream(handle.value, device_id)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def _spare_generator(device_id: int) -> Iterator[None]:
    """Gives a capture a copy of the random generator's state to claim as it begins.

    Some releases of torch refuse other threads a state that is claimed, and a failed capture
    leaves it claimed for ever.
    """
    generator = torch.cuda.default_generators[device_id]
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(state)
