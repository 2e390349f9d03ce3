"""What a client sees when `execute` fails, or returns what it should not."""

import builtins

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

import triton_python_backend_utils as pb_utils
from tests.support.clients import floats, infer
from tests.support.inside import reply
from tests.support.scripted import add_scripted, script

PREFIX = "Failed to process the request(s) for model 'scripted_0', message: "


def build(repository):
    add_scripted(repository)
    add_scripted(repository, "async", is_async=True)
    repository.add("no_execute", "class TritonPythonModel: pass")


def succeed(request):
    return [reply(1)]


def failure(client, execute, *arguments):
    """The error of the request, after which the model must still work."""
    with pytest.raises(InferenceServerException) as caught:
        infer(client, "scripted", {}, parameters=script(execute, *arguments))
    assert infer(client, "scripted", {}, parameters=script(succeed)) == {"Y": 1}
    return caught.value.status().removeprefix("StatusCode."), caught.value.message()


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("UNKNOWN", "UNKNOWN"),
        ("INTERNAL", "INTERNAL"),
        ("NOT_FOUND", "NOT_FOUND"),
        ("INVALID_ARG", "INVALID_ARGUMENT"),
        ("UNAVAILABLE", "UNAVAILABLE"),
        ("UNSUPPORTED", "UNIMPLEMENTED"),
        ("ALREADY_EXISTS", "ALREADY_EXISTS"),
        ("CANCELLED", "CANCELLED"),
    ],
)
def test_an_errors_code_becomes_the_status(client, code, status):
    def execute(request, code):
        error = pb_utils.TritonError("just this", getattr(pb_utils.TritonError, code))
        return [pb_utils.InferenceResponse(output_tensors=[], error=error)]

    assert failure(client, execute, code) == (status, "just this")


def test_an_error_with_awkward_text_still_arrives(client):
    def execute(request, text, times):
        return [pb_utils.InferenceResponse(error=pb_utils.TritonError(text * times))]

    assert failure(client, execute, "", 1)[0] == "INTERNAL"
    assert failure(client, execute, "file \udc80", 1) == ("INTERNAL", "file \\udc80")
    assert failure(client, execute, "長", 100_000)[1].startswith("長" * 100)


@pytest.mark.parametrize("kind", ["ValueError", "SystemExit", "KeyboardInterrupt", "StopIteration"])
def test_any_exception_fails_the_request_and_spares_the_model(client, kind):
    def execute(request, kind):
        raise getattr(builtins, kind)("on purpose")

    assert failure(client, execute, kind) == ("INTERNAL", f"{PREFIX}{kind}: on purpose")


@pytest.mark.parametrize("kind", ["ValueError", "SystemExit"])
def test_an_async_exception_spares_the_loop(client, kind):
    async def execute(request, kind):
        if kind:
            raise getattr(builtins, kind)("on purpose")
        return [reply(1)]

    with pytest.raises(InferenceServerException, match=f"{kind}: on purpose"):
        infer(client, "async", {}, parameters=script(execute, kind))
    assert infer(client, "async", {}, parameters=script(execute, None)) == {"Y": 1}


def test_the_traceback_goes_to_the_log_alone(server, client):
    def execute(request):
        raise pb_utils.TritonModelException("see the log")

    assert failure(client, execute)[1] == PREFIX + "TritonModelException: see the log"
    server.wait_for_log(r"ERROR +\[scripted\] triton_python_backend_utils.*: see the log")
    server.wait_for_log(r'ERROR +\[scripted\]   File ".*model\.py", line \d+, in execute')


@pytest.mark.parametrize(
    ("result", "phrase"),
    [
        ("empty", "Expected 1, got 0"),
        ("long", "Expected 1, got 2"),
        ("tuple", "Expected a list in the execute return, found tuple"),
        ("bare", "found InferenceResponse"),
        ("number", "Expected an 'InferenceResponse' object"),
        ("nothing", "dropped a request without sending a response"),
        ("hole", "dropped a request without sending a response"),
    ],
)
def test_a_wrong_return_value_is_named(client, result, phrase):
    def execute(request, result):
        return {
            "empty": [],
            "long": [reply(1), reply(2)],
            "tuple": (reply(1),),
            "bare": reply(1),
            "number": [1],
            "nothing": None,
            "hole": [None],
        }[result]

    status, message = failure(client, execute, result)
    assert status == "INTERNAL"
    assert phrase in message


def test_text_that_cannot_be_encoded_fails_its_request(client):
    def execute(request):
        text = pb_utils.Tensor("VALUE", np.array(["\udc80"], np.object_))
        return [pb_utils.InferenceResponse([text])]

    assert "tensor 'VALUE' cannot be sent: 'utf-8' codec" in failure(client, execute)[1]


def test_a_model_without_execute_loads_and_fails_each_request(client):
    assert client.is_model_ready("no_execute")
    with pytest.raises(InferenceServerException, match="no attribute 'execute'"):
        infer(client, "no_execute", {"X": floats(1)})
