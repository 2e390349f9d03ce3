"""Lets one test run through stock tritonclient on gRPC and on HTTP."""

import contextlib
import uuid
from multiprocessing.shared_memory import SharedMemory

import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

LIBRARIES = {"grpc": tritonclient.grpc, "http": tritonclient.http}
HTTP_STATUSES = {
    **dict.fromkeys(("INVALID_ARGUMENT", "ALREADY_EXISTS", "UNKNOWN", "CANCELLED"), 400),
    "NOT_FOUND": 404,
    "INTERNAL": 500,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
}


class Transport:
    """Makes requests for one of the two libraries."""

    def __init__(self, name):
        self.name = name
        self.library = LIBRARIES[name]

    def address(self, server):
        return server.address if self.name == "grpc" else server.http_address

    def connect(self, server):
        return self.library.InferenceServerClient(self.address(server))

    def inputs(self, arrays):
        inputs = []
        for name, array in arrays.items():
            datatype = np_to_triton_dtype(array.dtype)
            inputs.append(self.library.InferInput(name, list(array.shape), datatype))
            inputs[-1].set_data_from_numpy(array)
        return inputs

    def shared_input(self, name, shape, *place, datatype="FP32"):
        """`place` is the region, the size and perhaps the offset, here and in the next."""
        tensor = self.library.InferInput(name, shape, datatype)
        tensor.set_shared_memory(*place)
        return tensor

    def shared_output(self, name, *place):
        tensor = self.library.InferRequestedOutput(name)
        tensor.set_shared_memory(*place)
        return tensor

    @contextlib.contextmanager
    def refused(self, code, phrase):
        """`code` is gRPC's name for the status."""
        with pytest.raises(InferenceServerException) as caught:
            yield
        status = f"StatusCode.{code}" if self.name == "grpc" else str(HTTP_STATUSES[code])
        assert phrase in caught.value.message()
        assert caught.value.status() == status


@contextlib.contextmanager
def shared_memory(size):
    memory = SharedMemory(f"inferlane-test-{uuid.uuid4().hex}", create=True, size=size)
    try:
        yield memory
    finally:
        memory.close()
        memory.unlink()
