"""Responses, and the objects through which a model sends and receives them."""

from collections.abc import Iterator, Sequence
from typing import Protocol, runtime_checkable

from inferlane.core.request import Parameter
from triton_python_backend_utils import _parameters
from triton_python_backend_utils._errors import TritonError, TritonModelException
from triton_python_backend_utils._host import BlsCall
from triton_python_backend_utils._tensor import Tensor, held_bytes, tensor_list

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1

# Triton keeps all of an iterator's responses for a second pass. A stream may be endless.
_MAX_REPLAY_BYTES = 8 << 20
_RESPONSE_BYTES = 1 << 10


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


@runtime_checkable
class InferenceResponseSender(Protocol):
    """What `InferenceRequest.get_response_sender` returns. It works from any thread."""

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        """Send a response, the FINAL flag or both. Waits while the consumer is behind."""

    def is_cancelled(self) -> bool: ...


class ResponseIterator:
    """The responses to `exec(decoupled=True)`, as they arrive.

    A loop over an exhausted iterator starts again from the first response.
    """

    __slots__ = ("_answers", "_exhausted", "_kept", "_kept_bytes", "_replay")

    def __init__(self, answers: BlsCall[InferenceResponse]) -> None:
        self._answers = answers
        self._exhausted = False
        self._kept: list[InferenceResponse] = []
        self._kept_bytes = 0
        self._replay: Iterator[InferenceResponse] | None = None

    def __iter__(self) -> "ResponseIterator":
        if self._exhausted:
            if self._kept_bytes > _MAX_REPLAY_BYTES:
                raise TritonModelException(
                    f"responses of over {_MAX_REPLAY_BYTES >> 20} MiB in all can be iterated "
                    "only once; keep them in a list"
                )
            self._exhausted, self._replay = False, iter(self._kept)
        return self

    def __next__(self) -> InferenceResponse:
        try:
            return self._keep(next(self._answers)) if self._replay is None else next(self._replay)
        except StopIteration:
            self._exhausted = True
            raise

    def cancel(self) -> None:
        """Cancel the callee's work. The iterator then ends with a CANCELLED error."""
        self._answers.cancel()

    def _keep(self, response: InferenceResponse) -> InferenceResponse:
        if self._kept_bytes <= _MAX_REPLAY_BYTES:
            self._kept.append(response)
            self._kept_bytes += _RESPONSE_BYTES + sum(map(held_bytes, response._tensors))
            if self._kept_bytes > _MAX_REPLAY_BYTES:
                self._kept.clear()
        return response


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    for tensor in inference_response.output_tensors():
        if tensor.name() == name:
            return tensor
    return None
