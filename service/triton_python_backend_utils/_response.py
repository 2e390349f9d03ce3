"""Responses, and the objects through which a model sends and receives them."""

from collections.abc import Sequence
from typing import Protocol

from inferlane.core.request import Parameter
from triton_python_backend_utils import _parameters
from triton_python_backend_utils._errors import TritonError
from triton_python_backend_utils._host import Answers
from triton_python_backend_utils._tensor import Tensor, tensor_list

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1


class InferenceResponse:
    __slots__ = ("__weakref__", "_error", "_parameters", "_tensors")

    def __init__(
        self,
        output_tensors: Sequence[Tensor] = (),
        error: TritonError | None = None,
        parameters: dict[str, Parameter] | str | None = None,
    ) -> None:
        if error is not None and not isinstance(error, TritonError):
            raise TypeError(
                f"error must be a TritonError, got {type(error).__name__}; "
                "write error=pb_utils.TritonError(message)"
            )
        self._tensors = tensor_list("output_tensors", output_tensors)
        self._error = error
        self._parameters = None if parameters is None else _parameters.checked(parameters)

    def output_tensors(self) -> list[Tensor]:
        return list(self._tensors)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        """The parameters as JSON text; empty if there are none."""
        return _parameters.to_json(self._parameters) if self._parameters else ""

    def __repr__(self) -> str:
        return f"InferenceResponse({self._error or self._tensors!r})"


class InferenceResponseSender(Protocol):
    """What `InferenceRequest.get_response_sender` returns. It works from any thread."""

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        """Send a response, the FINAL flag or both. Waits while the consumer is behind."""

    def is_cancelled(self) -> bool: ...


class ResponseIterator:
    """The responses to `exec(decoupled=True)`, as they arrive."""

    __slots__ = ("_answers",)

    def __init__(self, answers: Answers) -> None:
        self._answers = answers

    def __iter__(self) -> "ResponseIterator":
        return self

    def __next__(self) -> InferenceResponse:
        return next(self._answers)

    def cancel(self) -> None:
        """Cancel the callee's work. The iterator then ends with a CANCELLED error."""
        self._answers.cancel()


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    for tensor in inference_response.output_tensors():
        if tensor.name() == name:
            return tensor
    return None
