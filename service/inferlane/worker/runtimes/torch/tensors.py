"""Our arrays as torch's values and back, sharing their memory."""

from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from inferlane.core import dlpack
from inferlane.core.arrays import Array, HostArray
from inferlane.core.datatypes import BF16, BYTES, STORAGE
from inferlane.core.errors import Code, InferenceError
from inferlane.worker.runtimes.tensors.module import decode_text
from inferlane.worker.runtimes.torch.nesting import is_text

# torch names its dtypes as numpy does, and has bfloat16 too.
DATATYPES = {
    torch.bfloat16 if name == BF16 else getattr(torch, dtype.name): name
    for name, dtype in STORAGE.items()
    if name != BYTES
}


def to_torch(name: str, array: Array) -> Any:
    """BYTES become a flat List[str], as on Triton."""
    if isinstance(array, HostArray) and array.datatype == BYTES:
        return decode_text(name, array)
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
