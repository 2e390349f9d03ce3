"""What is sent, and what must come back."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks import direct, load, models
from benchmarks.load import Timings, Traffic
from inferlane_protocol import inference_pb2 as pb

SMALL, IMAGE = 16, 3 * 224 * 224


class Workload(NamedTuple):
    model: str
    x: NDArray[Any]
    direct: direct.Model
    in_flight: int
    run: Callable[[int, Traffic, float], Timings] = load.unary
    responses: int = 1
    names: tuple[str, str] = ("X", "Y")

    def traffic(self, server: str) -> Traffic:
        y = self.direct(1)
        if self.run is load.http:
            return self._http_traffic(y, plain=server == "LitServe")
        request = pb.ModelInferRequest(model_name=self.model)
        is_text = self.x.dtype == object
        datatype = "BYTES" if is_text else "FP32"
        tensor = request.inputs.add(name=self.names[0], datatype=datatype, shape=self.x.shape)
        if is_text:
            request.raw_input_contents.append(
                len(self.x.item()).to_bytes(4, "little") + self.x.item()
            )
        elif server == "MLServer":  # typed contents are its usual form
            tensor.contents.fp32_contents.extend(self.x.ravel())
        else:
            request.raw_input_contents.append(self.x.tobytes())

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

    def _http_traffic(self, y: NDArray[Any], *, plain: bool) -> Traffic:
        values = self.x.tolist()
        tensor = {"name": "X", "datatype": "FP32", "shape": self.x.shape, "data": values}
        body = json.dumps({"X": values} if plain else {"inputs": [tensor]})
        path = "/predict" if plain else f"/v2/models/{self.model}/infer"
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"

        def verify(data: bytes, index: int) -> None:
            document = json.loads(data)
            _require_close(document["Y"] if plain else document["outputs"][0]["data"], y)

        request = f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()
        return Traffic(request, verify, self.in_flight)


def adding(model: str, size: int, times: int, in_flight: int, **options: Any) -> Workload:
    x = np.arange(size, dtype=np.float32) % 1000

    def add(batch: int) -> NDArray[Any]:
        y = x
        for _ in range(times):
            y = y + 1
        return y

    return Workload(model, x, add, in_flight, **options)


def streaming(in_flight: int) -> Workload:
    x = np.ones(SMALL, np.float32)

    def tokens(batch: int) -> NDArray[Any]:
        return np.stack([x[:1] + index for index in range(models.TOKENS)])

    return Workload("tokens", x, tokens, in_flight, load.stream, models.TOKENS)


def network(model: str, size: tuple[int, int]) -> Workload:
    row = (np.arange(256, dtype=np.float32) % 3 - 1).reshape(1, -1)
    return Workload(model, row, direct.network(size, row), 32)


def text(model: str, data: bytes, reference: direct.Model, names: tuple[str, str]) -> Workload:
    return Workload(model, np.array([[data]], object), reference, 32, names=names)


def _require_close(got: Any, expected: NDArray[Any]) -> None:
    np.testing.assert_allclose(np.asarray(got).ravel(), expected.ravel(), rtol=1e-6, atol=1e-3)


WORKLOADS = {
    "small, 1 in flight": adding("add", SMALL, 1, 1),
    "small, 32 in flight": adding("add", SMALL, 1, 32),
    "small, on a stream": adding("add", SMALL, 1, 32, run=load.stream),
    "small, HTTP": adding("add", SMALL, 1, 32, run=load.http),
    "batched network": network("batched", models.BATCHED),
    "600 kB": adding("add", IMAGE, 1, 4),
    "small, 3 steps": adding("chain", SMALL, 3, 32),
    "600 kB, 3 steps": adding("chain", IMAGE, 3, 4),
    "4 BLS calls": adding("caller", SMALL, models.CALLS, 8),
    "256 tokens": streaming(4),
    "looped network, merged": network("looped", models.LOOPED),
}
