"""Requests, responses and errors, as a model builds them."""

import collections
import json

import numpy as np
import pytest

import triton_python_backend_utils as pb_utils
from triton_python_backend_utils import (
    InferenceRequest,
    InferenceResponse,
    Tensor,
    TritonError,
    TritonModelException,
)

TENSOR = Tensor("T", np.zeros(1))
REQUIRED = {"model_name": "m", "inputs": [TENSOR], "requested_output_names": ["Y"]}


def request(**changes):
    return InferenceRequest(**{**REQUIRED, **changes})


def test_a_request_has_tritons_defaults():
    made = request()
    assert (made.request_id(), made.correlation_id(), made.flags(), made.timeout()) == ("", 0, 0, 0)
    assert (made.parameters(), made.requested_output_names()) == ("{}", {"Y"})
    assert not made.is_cancelled()


def test_a_request_takes_its_arguments_in_tritons_order():
    made = InferenceRequest("id", "chat", [TENSOR], ["Y"], "m", 2, 1, 30)
    assert (made.request_id(), made.correlation_id(), made.inputs()) == ("id", "chat", [TENSOR])
    assert (made.flags(), made.timeout()) == (1, 30)
    made.set_flags(2)
    assert made.flags() == 2


@pytest.mark.parametrize("missing", REQUIRED)
def test_a_request_needs_three_arguments(missing):
    with pytest.raises(TypeError, match=missing):
        InferenceRequest(**{key: value for key, value in REQUIRED.items() if key != missing})


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        *((name, None) for name in (*REQUIRED, "request_id", "correlation_id", "model_version")),
        ("flags", None),
        ("flags", -1),
        ("flags", np.zeros(2, int)),
        ("timeout", 1.0),
        ("timeout", -1),
        ("timeout", 10**400),
        ("correlation_id", 1 << 64),
        ("model_version", "1"),
        ("inputs", [np.zeros(1)]),
        ("inputs", TENSOR),
        ("requested_output_names", [None]),
        ("requested_output_names", "Y"),
        ("preferred_memory", pb_utils.TRITONSERVER_MEMORY_CPU),
    ],
    ids=lambda value: repr(value)[:25],
)
def test_a_request_refuses_the_wrong_type(argument, value):
    with pytest.raises(TypeError):
        request(**{argument: value})


@pytest.mark.parametrize("value", [True, np.uint64(1), np.float32(1), np.array([[True]])])
def test_a_number_may_come_from_numpy(value):
    flags = request(flags=value).flags()
    assert (type(flags), flags) == (int, 1)


@pytest.mark.parametrize("parameters", [[], "{", {1: 1}, {"a": None}, {"a": [1]}, {"a": 1 << 64}])
def test_parameters_must_be_flat(parameters):
    with pytest.raises(TritonModelException, match="parameters"):
        request(parameters=parameters)
    with pytest.raises(TritonModelException, match="parameters"):
        InferenceResponse(parameters=parameters)


def test_parameters_come_back_as_json_that_can_be_passed_on():
    parameters = {"text": "é", "number": -1, "flag": True, "ratio": 0.5}
    text = request(parameters=parameters).parameters()
    assert json.loads(text) == parameters
    assert request(parameters=text).parameters() == text
    assert InferenceResponse(parameters=parameters).parameters() == text


def test_a_request_takes_no_new_attributes():
    with pytest.raises(AttributeError):
        request().note = 1


def test_rescheduling_is_refused():
    request().set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_ALL)
    with pytest.raises(TritonModelException, match="RESCHEDULE"):
        request().set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)


@pytest.mark.parametrize("container", [list, tuple, collections.deque, np.array])
def test_tensors_may_come_in_any_sequence(container):
    assert InferenceResponse(container([TENSOR])).output_tensors() == [TENSOR]
    assert request(inputs=container([TENSOR])).inputs() == [TENSOR]


def test_none_is_no_tensor():
    with pytest.raises(TritonModelException):
        InferenceResponse(output_tensors=[None])
    with pytest.raises(TritonModelException):
        request(inputs=[None])
    with pytest.raises(TypeError):
        InferenceResponse(output_tensors=None)


def test_a_response_holds_an_error_or_none():
    error = TritonError("no")
    assert (error.message(), error.code()) == ("no", TritonError.INTERNAL)
    assert (InferenceResponse().has_error(), InferenceResponse().error()) == (False, None)
    assert InferenceResponse([], error).has_error()
    assert InferenceResponse(error=error).error() is error


def test_text_is_no_error_and_an_error_is_no_exception():
    with pytest.raises(TypeError, match=r"write error=pb_utils\.TritonError\(message\)"):
        InferenceResponse(error="no")
    with pytest.raises(TypeError):
        TritonError(ValueError("no"))
    with pytest.raises(TypeError):
        TritonError("no", 8)
    assert not issubclass(TritonError, BaseException)


def test_lookups_give_none_for_an_absent_name():
    made, response = request(), InferenceResponse([TENSOR])
    assert pb_utils.get_input_tensor_by_name(inference_request=made, name="T") is TENSOR
    assert pb_utils.get_output_tensor_by_name(inference_response=response, name="T") is TENSOR
    assert pb_utils.get_input_tensor_by_name(made, "U") is None
    assert pb_utils.get_output_tensor_by_name(response, "U") is None
