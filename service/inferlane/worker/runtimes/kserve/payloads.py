"""Payloads that read both as a v1 dict and as a v2 `InferRequest`.

KServe gives every model an `InferRequest` on v2, which a model written for v1 cannot read. These
serve both kinds, and build the second form only if the model reads it. There are two because
`isinstance(payload, dict)` can have only one answer; `v2.payload_type` picks it.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from kserve import InferInput, InferRequest

from inferlane.worker.runtimes.hosted import documents
from inferlane.worker.runtimes.hosted.exchange import Exchange
from inferlane.worker.runtimes.kserve import v1


class _LazyRequest(InferRequest):  # type: ignore[misc]
    def __init__(self, exchange: Exchange, model_name: str) -> None:
        header, is_grpc = exchange.task.header, "host" not in exchange.headers
        super().__init__(model_name, [], header.id or None, None, is_grpc, dict(header.parameters))
        del self.inputs  # so that the property below builds them
        self._exchange = exchange

    @cached_property
    def inputs(self) -> list[Any]:
        inputs = []
        for name, array in self._exchange.inputs.items():
            # As under KServe, strings are bytes on gRPC and text on HTTP.
            field = documents.Field(array.datatype, (-1,), is_binary=self.from_grpc)
            flat = array.reshaped((array.values.size,))
            data = documents.to_value(flat, field, as_list=True, as_array=False)
            own = dict(self._exchange.task.input_parameters.get(name, ())) or None
            inputs.append(InferInput(name, list(array.shape), array.datatype, data, own))
        return inputs


class DictPayload(dict[str, Any], _LazyRequest):
    """A real dict, which is an `InferRequest` too."""

    def __init__(self, exchange: Exchange, model_name: str) -> None:
        dict.__init__(self, v1.payload(exchange))
        _LazyRequest.__init__(self, exchange, model_name)

    def to_rest(self) -> tuple[dict[str, Any], None]:
        """KServe's REST client calls this, and a v1 predictor must get the dict."""
        return dict(self), None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a plain dict, since the exchange cannot be copied."""
        return dict, (dict(self),)


class RequestPayload(_LazyRequest):
    """An `InferRequest` that is not a dict, but can be read like one."""

    @cached_property
    def _document(self) -> dict[str, Any]:
        return v1.payload(self._exchange)

    def __getitem__(self, key: str) -> Any:
        return self._document[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._document)

    def __getattr__(self, name: str) -> Any:
        if name in ("get", "items", "keys", "pop", "values"):
            return getattr(self._document, name)
        raise AttributeError(f"'InferRequest' object has no attribute '{name}'")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a plain request, since the exchange cannot be copied."""
        arguments = (self.model_name, self.inputs, self.id, None, self.from_grpc, self.parameters)
        return InferRequest, arguments
