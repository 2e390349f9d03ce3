"""Makes requests, and checks their answers against the model called directly."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.load import Traffic
from inferlane_protocol import inference_pb2 as pb

Array = NDArray[Any]
_DATATYPES = {"uint8": "UINT8", "float32": "FP32", "object": "BYTES"}


class WrongAnswer(Exception):
    pass


def request(model: str, name: str, values: Array) -> pb.ModelInferRequest:
    message = pb.ModelInferRequest(model_name=model)
    message.inputs.add(name=name, datatype=_DATATYPES[values.dtype.name], shape=values.shape)
    if values.dtype == object:
        data = b"".join(len(text).to_bytes(4, "little") + text for text in values.ravel())
    else:
        data = values.tobytes()
    message.raw_input_contents.append(data)
    return message


def error_of(got: Array, expected: Array) -> float:
    """That of the worst row, as a share of the row's length."""
    if got.size != expected.size:
        return float("inf")
    got, expected = got.reshape(len(expected), -1), expected.reshape(len(expected), -1)
    return float(np.max(np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)))


def check(got: Array, expected: Array, tolerance: float) -> None:
    if not (error := error_of(got, expected)) <= tolerance:  # NaN is wrong too
        raise WrongAnswer(f"an answer is off by {error:.2g}, and the tolerance is {tolerance}")


def traffic(
    requests: Sequence[pb.ModelInferRequest],
    expected: Sequence[Array],
    tolerance: float,
    in_flight: int,
) -> list[Traffic]:
    if not all(error_of(*pair) > 2 * tolerance for pair in itertools.permutations(expected, 2)):
        raise ValueError("the right answers are too alike for the check to tell them apart")

    def one(message: pb.ModelInferRequest, right: Array) -> Traffic:
        def verify(data: bytes, index: int) -> None:
            [raw] = pb.ModelInferResponse.FromString(data).raw_output_contents
            check(np.frombuffer(raw, np.float32), right, tolerance)

        return Traffic(message.SerializeToString(), verify, in_flight)

    return list(itertools.starmap(one, zip(requests, expected, strict=True)))
