"""`Tensor`: a named array, in host or device memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferlane.core import datatypes, dlpack
from inferlane.core.arrays import Array, DeviceArray, HostArray
from triton_python_backend_utils import _host
from triton_python_backend_utils._errors import TritonModelException, as_text


class Tensor:
    __slots__ = ("__weakref__", "_array", "_name")

    _array: Array
    _name: str

    def __init__(self, name: str, array: NDArray[Any], /) -> None:
        """Wrap the array. A contiguous one is not copied."""
        if not isinstance(array, np.ndarray):
            raise TypeError(
                f"the data of tensor {name!r} must be a numpy array, got {type(array).__name__}"
            )
        self._name = name if type(name) is str and name else _checked_name(name)
        datatype = datatypes.from_dtype(array.dtype)
        if datatype is None:
            hint = "; convert text with .astype(np.object_)" if array.dtype.kind in "UT" else ""
            raise TritonModelException(
                f"NumPy dtype is not supported: tensor {name!r} is {array.dtype}{hint}"
            )
        values = np.asarray(array, order="C")
        if datatype == datatypes.BF16:
            values = values.view(np.uint16)
        self._array = HostArray(datatype, values)

    @staticmethod
    def _wrap(name: str, array: Array) -> "Tensor":
        tensor = object.__new__(Tensor)
        tensor._name = name
        tensor._array = array
        return tensor

    @staticmethod
    def from_dlpack(name: str, source: Any, /) -> "Tensor":
        """Share the memory of a DLPack capsule or of an object with `__dlpack__`."""
        name = _checked_name(name)
        try:
            return Tensor._wrap(name, _import(name, source))
        except dlpack.DLPackError as error:
            raise TritonModelException(str(error)) from None

    def name(self) -> str:
        return self._name

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return datatypes.NUMBERS[self._array.datatype]

    def is_cpu(self) -> bool:
        return isinstance(self._array, HostArray)

    def as_numpy(self) -> NDArray[Any]:
        array = self._array
        if type(array) is not HostArray:
            raise TritonModelException(
                f"Tensor is stored in GPU and cannot be converted to NumPy. Use DLPack for "
                f"{self._name!r}."
            )
        if array.datatype == datatypes.BF16:
            raise TritonModelException(
                f"Tensor dtype is BF16 and cannot be converted to NumPy. Use DLPack for "
                f"{self._name!r}."
            )
        return array.values

    def to_dlpack(self) -> Any:
        """A capsule over the same memory, which is ready for use on any CUDA stream."""
        return self._export()

    def __dlpack__(self, stream: int | None = None, **options: object) -> Any:
        if options.get("copy") or options.get("dl_device") not in (None, self.__dlpack_device__()):
            raise BufferError("a Tensor can only be exported in place, without a copy")
        return self._export()

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self._array)

    def __repr__(self) -> str:
        return f"Tensor({self._name!r}, {self._array.datatype}, {self.shape()})"

    def _export(self) -> Any:
        array = self._array
        if isinstance(array, DeviceArray) and (host := _host.find()):
            return host.export_device_tensor(array)
        try:
            return dlpack.export(array)
        except dlpack.DLPackError as error:
            raise TritonModelException(str(error)) from None


def _checked_name(name: object) -> str:
    if text := as_text("a tensor's name", name):
        return text
    raise TritonModelException("Tensor name cannot be an empty string.")


def _import(name: str, source: Any) -> Array:
    if isinstance(source, Tensor):
        if source._array.datatype == datatypes.BYTES:
            raise dlpack.DLPackError(dlpack.NO_STRINGS)
        return source._array
    if isinstance(source, np.ndarray):
        # numpy itself refuses to export a read-only array.
        if source.dtype.kind in "OSUT":
            raise dlpack.DLPackError(dlpack.NO_STRINGS)
        if not source.flags.c_contiguous:
            raise dlpack.DLPackError(dlpack.NOT_CONTIGUOUS)
        return Tensor(name, source)._array
    host = _host.find()
    if hasattr(source, "__dlpack__"):
        if host and source.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            return host.import_device_tensor(source)
        source = source.__dlpack__()
    array = dlpack.adopt(source)
    return host.import_device_tensor(array) if host and isinstance(array, DeviceArray) else array


def held_bytes(tensor: Tensor) -> int:
    """The memory that a tensor from the server keeps alive."""
    array = tensor._array
    if isinstance(array, HostArray) and array.datatype == datatypes.BYTES:
        return array.nbytes + sum(map(len, array.values.flat))
    return array.nbytes


def tensor_list(argument: str, tensors: Any) -> list[Tensor]:
    if type(tensors) is not list and not isinstance(tensors, Sequence | np.ndarray):
        raise TypeError(f"{argument} must be a list of Tensor, got {type(tensors).__name__}")
    for tensor in tensors:
        if type(tensor) is Tensor:
            continue
        if tensor is None:
            raise TritonModelException(f"{argument} must not contain None.")
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{argument} must hold only Tensor, got {type(tensor).__name__}")
    return list(tensors)
