"""What a test model does on CUDA.

Every kernel reads, delays, reads again and only then writes. Its first read comes before a writer
that it has not waited for, and its second after the reuse of memory that was freed too soon. If
the two differ it writes NaN. A new output is NaN until then too.
"""

import warnings

import torch
from torch.utils.dlpack import from_dlpack as from_capsule
from torch.utils.dlpack import to_dlpack as to_capsule

from inferlane.worker.devices import driver

__all__ = ["add", "address", "delay", "from_capsule", "on_side_stream", "report", "to_capsule"]

_DELAY_CYCLES = 5_000_000
_STALL_CYCLES = 1_000_000_000  # about half a second
_LATE_WEIGHTS = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.amount = torch.full(({size} // 4,), torch.nan, device="cuda")
        torch.cuda._sleep({cycles})
        self.amount.fill_({amount})

    def forward(self, X):
        return X + self.amount[0]
"""


def address(tensor):
    return tensor.data_ptr()


def add(tensor, amount, in_place=False):
    read = tensor.clone()
    result = tensor if in_place else torch.full_like(tensor, torch.nan)
    torch.cuda._sleep(_DELAY_CYCLES)
    return result.copy_(torch.where(read == tensor, read + amount, torch.nan))


def delay():
    """Keeps the current stream busy for much longer than a kernel does."""
    torch.cuda._sleep(10 * _DELAY_CYCLES)


def on_side_stream():
    return torch.cuda.stream(torch.cuda.Stream())


def report():
    devices = driver.devices_in_use()
    return {
        "devices": devices,
        "allocated": sum(map(torch.cuda.memory_allocated, devices)),
        "reserved": sum(map(torch.cuda.memory_reserved, devices)),
        "current_device": torch.cuda.current_device(),
    }


class _Add(torch.nn.Module):
    def __init__(self, amount, in_place):
        super().__init__()
        self.amount = float(amount)
        self.in_place = in_place

    def forward(self, X):
        read = X.clone()
        Y = X if self.in_place else torch.full_like(X, torch.nan)
        delay = torch.ones(1 << 27, device=X.device).cumsum(0).cumsum(0)[0] - 1
        amount = delay + self.amount
        if X.size(-1) == 7:
            amount = torch.zeros(1 << 40, device=X.device)[0]
        if X.size(-1) == 13:
            amount = X.flatten()[(delay + 1e6).long().view(1)]
        # Adding the delay's 0 keeps the compiler from moving the second read before it.
        return Y.copy_(torch.where(read == X + delay, read + amount, torch.nan))


def save_module(path, amount, in_place):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.script(_Add(amount, in_place)), path)


def save_late_weights(folder, amount, size):
    source = _LATE_WEIGHTS.format(amount=amount, size=size, cycles=_STALL_CYCLES)
    (folder / "model.py").write_text(source)
