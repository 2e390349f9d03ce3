"""What a test model does on CUDA. Every kernel is slow, so that a missing wait shows."""

import warnings

import torch
from torch.utils.dlpack import from_dlpack as from_capsule
from torch.utils.dlpack import to_dlpack as to_capsule

__all__ = ["add", "address", "from_capsule", "on_side_stream", "report", "to_capsule"]

_DELAY_CYCLES = 5_000_000


def address(tensor):
    return tensor.data_ptr()


def add(tensor, amount, in_place=False):
    torch.cuda._sleep(_DELAY_CYCLES)
    return tensor.add_(amount) if in_place else tensor + amount


def on_side_stream():
    return torch.cuda.stream(torch.cuda.Stream())


def report():
    return {"allocated": torch.cuda.memory_allocated()}


class _Add(torch.nn.Module):
    def __init__(self, amount, in_place):
        super().__init__()
        self.amount = float(amount)
        self.in_place = in_place

    def forward(self, X):
        delay = torch.ones(1 << 27, device=X.device).cumsum(0).cumsum(0)[0] - 1
        amount = delay + self.amount
        if X.size(-1) == 7:
            amount = torch.zeros(1 << 40, device=X.device)[0]
        if X.size(-1) == 13:
            amount = X.flatten()[(delay + 1e6).long().view(1)]
        return X.add_(amount) if self.in_place else X + amount


def save_module(path, amount, in_place):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.script(_Add(amount, in_place)), path)
