"""CUDA aborts a capture if the process waits for the whole device, so these exclude each other.

The lock is below the device interface, where the simulated device does not reach. So this runs
the real classes, with torch's calls replaced.
"""

from unittest.mock import MagicMock

import pytest


@pytest.mark.slow
def test_captures_and_calls_that_wait_for_the_device_hold_one_lock(monkeypatch):
    from inferlane.worker.devices import cuda, cuda_graphs

    torch, locked = MagicMock(), []
    for module in (cuda, cuda_graphs):
        monkeypatch.setattr(module, "torch", torch)
    monkeypatch.setattr(cuda_graphs, "_capture_stream", MagicMock())

    def note(*arguments, **options):
        locked.append(cuda.capture_lock.locked())

    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize = torch.cuda.empty_cache = note
    graph.capture_begin = graph.capture_end = graph.reset = note
    pool = cuda_graphs.CudaGraphPool(0)
    pool.capture(note)
    pool.close()
    cuda.CudaDevice(0).synchronize()
    cuda.empty_cache(0)
    assert locked == [True] * 6
    assert not cuda.capture_lock.locked()
