"""Requests that Triton refuses, each with its status and the phrase that clients match on."""

from typing import NamedTuple

import numpy as np
from grpc import StatusCode

from tests.server.transports.grpc import models
from tests.server.transports.grpc.models import A_AND_B, rows
from tests.support.clients import floats
from tests.support.wire import request


class BadRequest(NamedTuple):
    message: object
    phrase: str
    code: StatusCode = StatusCode.INVALID_ARGUMENT


def build(repository):
    models.add_echo(repository)
    models.add_reporter(repository)
    models.add_reporter(repository, "batched", "max_batch_size: 4\n", optional=False)
    models.add_streamer(repository)


def _with_a(a, **fields):
    return request("reporter", {**A_AND_B, "A": a}, **fields)


def _with_parameter(key, value):
    return request("reporter", A_AND_B, parameters={key: value})


def _strings(count, data):
    return request("echo", {"BYTES": ("BYTES", [1, count], data)})


_PAIR = floats(1, 2)
_ONE_STRING = b"\x01\0\0\0a"

BAD_REQUESTS = {
    "unknown model": BadRequest(
        request("nobody", A_AND_B),
        "Request for unknown model: 'nobody' is not found",
        StatusCode.NOT_FOUND,
    ),
    "no model name": BadRequest(
        request(""), "Request for unknown model: '' is not found", StatusCode.NOT_FOUND
    ),
    "unknown version": BadRequest(
        request("reporter", A_AND_B, model_version="9"),
        "Request for unknown model: 'reporter' version 9 is not found",
        StatusCode.NOT_FOUND,
    ),
    "version is not a number": BadRequest(
        request("reporter", A_AND_B, model_version="x"),
        "failed to get model version from specified version string 'x'",
    ),
    "too few inputs": BadRequest(
        request("batched", {"A": rows(1)["A"]}),
        "[request id: <id_unknown>] expected 2 inputs but got 1 inputs for model 'batched'. "
        "Got input(s) ['A'], but missing required input(s) ['B']. "
        "Please provide all required input(s).",
    ),
    "too few inputs with optional ones": BadRequest(
        request("reporter", {"A": _PAIR}, id="mine"),
        "[request id: mine] expected number of inputs between 2 and 3 but got 1 inputs for "
        "model 'reporter'. Got input(s) ['A'], but missing required input(s) ['B'].",
    ),
    "too many inputs": BadRequest(
        request("batched", {**rows(1), "D": rows(1)["A"]}),
        "expected 2 inputs but got 3 inputs for model 'batched'",
    ),
    "unknown input": BadRequest(
        request("reporter", {"A": _PAIR, "D": _PAIR}),
        "unexpected inference input 'D' for model 'reporter'",
    ),
    "unknown output": BadRequest(
        request("reporter", A_AND_B, ["D"]), "unexpected inference output 'D' for model 'reporter'"
    ),
    "repeated input": BadRequest(
        request("reporter", [*A_AND_B.items(), ("A", _PAIR)]), "input 'A' already exists in request"
    ),
    "wrong datatype": BadRequest(
        _with_a(np.int32([1, 2])),
        "inference input 'A' data-type is 'INT32', but model 'reporter' expects 'FP32'",
    ),
    "unknown datatype": BadRequest(
        _with_a(("FLOAT", [2], bytes(8))), "but model 'reporter' expects 'FP32'"
    ),
    "wrong shape": BadRequest(
        _with_a(floats(1, 2, 3)),
        "unexpected shape for input 'A' for model 'reporter'. Expected [2], got [3].",
    ),
    "wrong rank": BadRequest(
        _with_a(_PAIR[None]),
        "unexpected shape for input 'A' for model 'reporter'. Expected [2], got [1,2].",
    ),
    "wrong shape in a batch": BadRequest(
        request("batched", {**rows(1), "A": floats([1, 2, 3])}),
        "unexpected shape for input 'A' for model 'batched'. Expected [-1,2], got [1,3].",
    ),
    "too little data": BadRequest(
        _with_a(("FP32", [2], bytes(4))),
        "input byte size mismatch for input 'A' for model 'reporter'. Expected 8, got 4",
    ),
    "too much data": BadRequest(
        _with_a(("FP32", [2], bytes(12))),
        "input byte size mismatch for input 'A' for model 'reporter'. Expected 8, got 12",
    ),
    "too little typed data": BadRequest(
        request("echo", {"FP32": ("FP32", [1, 2], {"fp32_contents": [1]})}), "Expected 8, got 4"
    ),
    "no data": BadRequest(
        request("echo", {"FP32": ("FP32", [1, 2], None)}),
        "unable to find data for input tensor 'FP32' for model 'echo' in request.",
    ),
    "too few strings": BadRequest(
        _strings(2, _ONE_STRING), "expected 2 string elements for inference input 'BYTES'"
    ),
    "too many strings": BadRequest(_strings(2, _ONE_STRING * 3), "for inference input 'BYTES'"),
    "string cut short": BadRequest(_strings(1, b"\x09\0\0\0a"), "for inference input 'BYTES'"),
    "too few of many strings": BadRequest(
        _strings(5000, _ONE_STRING * 4999),
        "expected 5000 string elements for inference input 'BYTES'",
    ),
    "negative dimension": BadRequest(
        request("echo", {"FP32": ("FP32", [-1, 2], bytes(8))}), "for input 'FP32' for model 'echo'"
    ),
    "negative priority": BadRequest(
        _with_parameter("priority", -1), "invalid value for 'priority', expected"
    ),
    "priority is not an integer": BadRequest(
        _with_parameter("priority", "high"), "invalid value type for 'priority' parameter"
    ),
    "timeout is not an integer": BadRequest(
        _with_parameter("timeout", 1.5), "invalid value type for 'timeout' parameter"
    ),
    "sequence flag is not a bool": BadRequest(
        _with_parameter("sequence_start", 1), "invalid value type for 'sequence_start' parameter"
    ),
    "sequence id is a bool": BadRequest(
        _with_parameter("sequence_id", True), "invalid value type for 'sequence_id' parameter"
    ),
    "parameter without a value": BadRequest(
        _with_parameter("empty", {}), "invalid value type for 'empty' parameter"
    ),
    "reserved parameter": BadRequest(
        _with_parameter("triton_secret", 1),
        "parameter keys starting with 'triton_' are reserved for Triton usage",
    ),
    "batch of none": BadRequest(request("batched", rows(0)), "'batched'"),
    "batch too large": BadRequest(
        request("batched", rows(5)), "inference request batch-size must be <= 4 for 'batched'"
    ),
    "no batch dimension": BadRequest(request("batched", A_AND_B), "unexpected shape for input '"),
    "scalar in place of a batch": BadRequest(
        request("batched", {"A": np.float32(1), "B": np.float32(1)}),
        "has no shape but model requires batch dimension for 'batched'",
    ),
    "unequal batches": BadRequest(
        request("batched", {"A": rows(1)["A"], "B": rows(2)["B"]}),
        "batch size does not match other inputs for 'batched'",
    ),
    "typed contents beside raw": BadRequest(
        _with_a(("FP32", [2], {"fp32_contents": [1, 2]})),
        "contents field must not be specified when using raw_input_contents for 'A' for model "
        "'reporter'",
    ),
    "fewer raw contents than inputs": BadRequest(
        _with_a(("FP32", [2], None)),
        "unable to find data for input tensor 'B' for model 'reporter' in request.",
    ),
    "typed contents in the wrong field": BadRequest(
        request("echo", {"FP32": ("FP32", [1, 1], {"int_contents": [1]})}), "'FP32'"
    ),
    "typed contents for FP16": BadRequest(
        request("echo", {"FP16": ("FP16", [1, 1], {"fp32_contents": [1]})}), "'FP16'"
    ),
}
