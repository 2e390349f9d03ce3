"""Converts errors and tensors between the client, the front end and a runtime."""

import inferlane_client as client
from inferlane.core import arrays, strings
from inferlane.core.arrays import HostArray
from inferlane.core.datatypes import BYTES
from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Tensor

_ERRORS: dict[Code, type[client.RemoteError]] = {
    Code.NOT_FOUND: client.NotFound,
    Code.INVALID_ARG: client.InvalidRequest,
    Code.UNAVAILABLE: client.Unavailable,
    Code.UNSUPPORTED: client.Unsupported,
    Code.CANCELLED: client.Cancelled,
}


def to_error(error: InferenceError) -> client.RemoteError:
    return _ERRORS.get(error.code, client.ModelError)(error.message)


def code_of(error: client.RemoteError) -> Code:
    return next((code for code, kind in _ERRORS.items() if isinstance(error, kind)), Code.INTERNAL)


def to_tensor(name: str, array: HostArray) -> Tensor:
    values = array.values
    is_text = array.datatype == BYTES
    data = strings.pack(values.reshape(-1).tolist()) if is_text else values.tobytes()
    return Tensor(name, array.datatype, array.shape, data)


def to_host_array(tensor: Tensor) -> HostArray:
    values = arrays.from_bytes(tensor.datatype, tensor.shape, bytes(tensor.content()))
    return HostArray(tensor.datatype, values)
