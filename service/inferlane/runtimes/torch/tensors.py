"""Our arrays as torch's values and back, sharing their memory."""

from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from inferlane.core import dlpack
from inferlane.core.arrays import Array, HostArray
from inferlane.core.datatypes import BYTES
from inferlane.core.errors import Code, InferenceError
from inferlane.runtimes.tensors import text
from inferlane.runtimes.torch.nesting import is_text

DATATYPES = {
    torch.bool: "BOOL",
    torch.uint8: "UINT8",
    torch.uint16: "UINT16",
    torch.uint32: "UINT32",
    torch.uint64: "UINT64",
    torch.int8: "INT8",
    torch.int16: "INT16",
    torch.int32: "INT32",
    torch.int64: "INT64",
    torch.float16: "FP16",
    torch.float32: "FP32",
    torch.float64: "FP64",
    torch.bfloat16: "BF16",
}


def to_torch(name: str, array: Array) -> Any:
    """BYTES become a flat List[str], as on Triton."""
    if isinstance(array, HostArray) and array.datatype == BYTES:
        return text.decode(name, array)
    return from_dlpack(dlpack.export(array))


def from_torch(name: str, value: object, *, copy: bool) -> Array:
    if is_text(value):
        return HostArray(BYTES, np.array(value, np.object_))
    if not isinstance(value, torch.Tensor):
        found = "a list of other things" if isinstance(value, list) else type(value).__name__
        message = f"output '{name}' must be a tensor or a list of strings, got {found}"
        raise InferenceError(Code.INTERNAL, message)
    tensor = value.detach().resolve_conj().resolve_neg()  # DLPack would drop a pending sign
    tensor = tensor.clone(memory_format=torch.contiguous_format) if copy else tensor.contiguous()
    return dlpack.adopt(to_dlpack(tensor))
