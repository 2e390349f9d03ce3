"""What is sent, and what must come back.

A workload's requests differ in their ids and values, so that no server gains by remembering one.
They share their names and shapes, as most clients' requests do, and inferlane does cache those.
A request with a parameter of its own misses that cache.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks import direct, load, models
from benchmarks.load import Timings, Traffic
from inferlane_protocol import inference_pb2 as pb

SMALL, LARGE = 16, 150_000  # floats

_MAX_REQUESTS = 2048  # twice what inferlane's cache of request layouts holds
_MAX_FLOATS = 8 * LARGE  # in all of a workload's requests


class Workload(NamedTuple):
    model: str
    inputs: NDArray[Any]  # one for each request
    answers: Callable[[], NDArray[Any]]  # likewise
    in_flight: int
    run: Callable[[int, Sequence[Traffic], float], Timings] = load.unary
    responses: int = 1
    names: tuple[str, str] = ("X", "Y")
    has_own_parameter: bool = False

    def traffic(self, server: str) -> list[Traffic]:
        make = self._http_traffic if self.run is load.http else self._grpc_traffic
        pairs = enumerate(zip(self.inputs, self.answers(), strict=True))
        return [make(server, str(number), x, y) for number, (x, y) in pairs]

    def _grpc_traffic(self, server: str, id: str, x: NDArray[Any], y: NDArray[Any]) -> Traffic:
        request = pb.ModelInferRequest(model_name=self.model, id=id)
        if self.has_own_parameter:
            request.parameters["caller"].string_param = id
        is_text = x.dtype == object
        datatype = "BYTES" if is_text else "FP32"
        tensor = request.inputs.add(name=self.names[0], datatype=datatype, shape=x.shape)
        if is_text:
            request.raw_input_contents.append(len(x.item()).to_bytes(4, "little") + x.item())
        elif server == "MLServer":  # typed contents are its usual form
            tensor.contents.fp32_contents.extend(x.ravel())
        else:
            request.raw_input_contents.append(x.tobytes())

        def verify(data: bytes, index: int) -> None:
            if self.run is load.stream:
                streamed = pb.ModelStreamInferResponse.FromString(data)
                if streamed.error_message:
                    raise RuntimeError(streamed.error_message)
                response = streamed.infer_response
            else:
                response = pb.ModelInferResponse.FromString(data)
            at = [output.name for output in response.outputs].index(self.names[1])
            got: Any = response.outputs[at].contents.fp32_contents
            if response.raw_output_contents:
                got = np.frombuffer(response.raw_output_contents[at], np.float32)
            _require_close(got, y[index] if self.responses > 1 else y)

        return Traffic(request.SerializeToString(), verify, self.in_flight, self.responses)

    def _http_traffic(self, server: str, id: str, x: NDArray[Any], y: NDArray[Any]) -> Traffic:
        values, plain = x.tolist(), server == "LitServe"
        tensor = {"name": "X", "datatype": "FP32", "shape": x.shape, "data": values}
        body = json.dumps({"X": values} if plain else {"id": id, "inputs": [tensor]})
        path = "/predict" if plain else f"/v2/models/{self.model}/infer"
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"

        def verify(data: bytes, index: int) -> None:
            document = json.loads(data)
            _require_close(document["Y"] if plain else document["outputs"][0]["data"], y)

        request = f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()
        return Traffic(request, verify, self.in_flight)


def adding(model: str, size: int, times: int, in_flight: int, **options: Any) -> Workload:
    x = _floats(min(max(_MAX_FLOATS // size, 2), _MAX_REQUESTS), size)
    return Workload(model, x, lambda: x + times, in_flight, **options)


def streaming(responses: int, in_flight: int) -> Workload:
    x = _floats(_MAX_REQUESTS // responses, SMALL)
    y = x[:, :1] + np.arange(responses)
    return Workload(f"stream_{responses}", x, lambda: y, in_flight, load.stream, responses)


def network(model: str, size: tuple[int, int]) -> Workload:
    rows = np.random.default_rng(0).integers(-1, 2, (_MAX_REQUESTS, 256)).astype(np.float32)
    answers = functools.cache(lambda: direct.network(size, rows))
    return Workload(model, rows[:, np.newaxis], answers, 32)


def repeating(model: str, data: bytes, reference: direct.Model, names: tuple[str, str]) -> Workload:
    """The one workload whose requests are all alike, since each right answer is dear."""
    return Workload(model, np.array([[[data]]], object), lambda: reference(1), 32, names=names)


def _floats(count: int, size: int) -> NDArray[Any]:
    """Not whole numbers, which are much quicker to read and write as JSON."""
    return np.random.default_rng(0).random((count, size), np.float32)


def _require_close(got: Any, expected: NDArray[Any]) -> None:
    got, expected = np.ravel(got), np.ravel(expected)
    if got.shape != expected.shape or not (abs(got - expected) <= 1e-3).all():
        raise AssertionError(f"Not equal: expected {expected}, got {got}")


MERGED = "looped MLP, merged by inferlane"
WORKLOADS = {
    "x + 1, 1 in flight": adding("add", SMALL, 1, 1),
    "x + 1, 32 in flight": adding("add", SMALL, 1, 32),
    "x + 1, unique parameter": adding("add", SMALL, 1, 32, has_own_parameter=True),
    "x + 1, on a stream": adding("add", SMALL, 1, 32, run=load.stream),
    "x + 1, JSON over HTTP": adding("add", SMALL, 1, 32, run=load.http),
    "x + 1, 600 kB": adding("add", LARGE, 1, 4),
    "3 steps of x + 1": adding("chain", SMALL, 3, 32),
    "3 steps of x + 1, 600 kB": adding("chain", LARGE, 3, 4),
    "4 BLS calls of x + 1": adding("caller", SMALL, models.CALLS, 8),
    "256 one-float responses": streaming(models.LONG_STREAM, 4),
    "batched MLP": network("batched", models.BATCHED),
    MERGED: network("looped", models.LOOPED),
}
