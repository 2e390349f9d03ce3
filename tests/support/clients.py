"""Short ways to call a server through stock tritonclient."""

import queue
from concurrent.futures import Future

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from tests.support.server import PATIENCE


def floats(*values):
    return np.array(values, np.float32)


def to_inputs(arrays):
    inputs = []
    for name, array in arrays.items():
        inputs.append(triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    return inputs


def to_arrays(result):
    return {tensor.name: result.as_numpy(tensor.name) for tensor in result.get_response().outputs}


def _requested(outputs):
    return outputs and [triton.InferRequestedOutput(name) for name in outputs]


def infer(client, model, arrays, outputs=None, **options):
    """The outputs by name. Raises InferenceServerException."""
    options.setdefault("client_timeout", PATIENCE)
    return to_arrays(client.infer(model, to_inputs(arrays), outputs=_requested(outputs), **options))


def infer_later(client, model, arrays, outputs=None, **options):
    """A future of what `infer` gives. Its `call.cancel()` cancels the request."""
    future = Future()

    def settle(result, error):
        future.set_exception(error) if error else future.set_result(to_arrays(result))

    future.call = client.async_infer(
        model, to_inputs(arrays), settle, outputs=_requested(outputs), **options
    )
    return future


class Stream:
    """A context manager over the client's one stream."""

    def __init__(self, client, **options):
        self._client = client
        self._received = queue.Queue()
        client.start_stream(lambda result, error: self._received.put(error or result), **options)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._client.stop_stream(cancel_requests=True)

    def send(self, model, arrays, outputs=None, **options):
        options.setdefault("enable_empty_final_response", True)
        self._client.async_stream_infer(
            model, to_inputs(arrays), outputs=_requested(outputs), **options
        )

    def receive(self):
        """The next InferResult. Raises InferenceServerException for an error."""
        item = self._received.get(timeout=PATIENCE)
        if isinstance(item, Exception):
            raise item
        return item

    def collect(self):
        """The outputs of each response that has any, up to the final one."""
        responses = []
        while True:
            result = self.receive()
            if arrays := to_arrays(result):
                responses.append(arrays)
            if result.get_response().parameters["triton_final_response"].bool_param:
                return responses
