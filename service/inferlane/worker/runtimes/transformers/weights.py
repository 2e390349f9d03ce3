"""Stores the weights of linear layers as a CPU reads them fastest, with the same values."""

import math
from typing import TypeGuard

import torch

_FLOAT32_ROUNDING = 2.0**-24
# Models only call the layers of these names. Of some others they read the weight itself.
_ONLY_CALLED = (
    *("q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj"),
    *("gate_proj", "up_proj", "gate_up_proj", "down_proj", "lm_head"),
)


def transpose_weights(model: torch.nn.Module) -> None:
    """BLAS multiplies a few rows up to twice as fast by a weight that is stored by columns."""
    for layer in filter(_is_float32_on_cpu, model.modules()):
        by_columns = layer.weight.t().contiguous().t()
        # A new parameter, since a tied embedding is still read by rows.
        layer.weight = torch.nn.Parameter(by_columns, requires_grad=False)


def halve_weights(model: torch.nn.Module) -> None:
    """Keep in 16 bits each weight that was published in 16 bits, and still compute in float32.

    A step of generation reads every weight for a few tokens, so its time follows their size.
    """
    has_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm")
    if not (has_fbgemm and hasattr(torch.ops.quantized, "linear_dynamic_fp16")):
        return
    for parent in list(model.modules()):
        for name in _ONLY_CALLED:
            layer = getattr(parent, name, None)
            if _is_float32_on_cpu(layer) and _fits_float16(layer.weight):
                setattr(parent, name, HalvedLinear(layer))


class HalvedLinear(torch.nn.Module):
    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        self._packed = torch.ops.quantized.linear_prepack_fp16(layer.weight, layer.bias)
        self._multiply = torch.ops.quantized.linear_dynamic_fp16.default
        # Models ask it for its type and device. Its values would fail the check at the load.
        self.weight = layer.weight.new_full((), math.nan).expand_as(layer.weight)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        product: torch.Tensor = self._multiply(rows, self._packed)
        return product

    __call__ = forward  # it has no hooks, and a step would look for them hundreds of times


def _is_float32_on_cpu(layer: object) -> TypeGuard[torch.nn.Linear]:
    if type(layer) is not torch.nn.Linear:
        return False
    return layer.weight.is_cpu and layer.weight.dtype == torch.float32


def _fits_float16(weight: torch.Tensor) -> bool:
    """The tiniest bfloat16 values lose a few bits, but far less than float32 rounds away."""
    return bool(torch.dist(weight, weight.half().float()) <= _FLOAT32_ROUNDING * weight.norm())
