"""The blocking client."""

import contextlib
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any, Protocol, Self

from inferlane_client._base import ModelBase, OpenRequests, SequenceBase, has_outputs, only_model
from inferlane_client._endpoint import Endpoint, Tls
from inferlane_client._messages import ModelMetadata, Options, Parameter, Reply, Request
from inferlane_client._outputs import Outputs, ReplyReader

if TYPE_CHECKING:
    from inferlane_client._grpc_sync import Duplex, GrpcTransport
    from inferlane_client._http_sync import HttpTransport


class _Transport(Protocol):
    def infer(self, request: Request) -> Reply: ...

    def stream(self, request: Request) -> Generator[Reply, None, None]: ...

    def duplex(self, options: Options) -> "Duplex": ...

    def close(self) -> None: ...


def _open(endpoint: Endpoint) -> "GrpcTransport | HttpTransport":
    # Imported late, so that a program loads only the library that it uses.
    if endpoint.is_grpc:
        from inferlane_client._grpc_sync import GrpcTransport

        return GrpcTransport(endpoint)
    from inferlane_client._http_sync import HttpTransport

    return HttpTransport(endpoint)


class RemoteModel(ModelBase):
    """A served model that is called like a torch module. Threads may share it.

    `url` is `grpc://HOST:PORT/NAME[/VERSION]`, or the same with grpcs, http or https. With no name,
    it is the server's only ready model. `timeout` is the seconds that each whole call may take.
    """

    metadata: ModelMetadata
    _transport: _Transport

    def __init__(
        self,
        url: str,
        *,
        timeout: float | None = None,
        token: str | None = None,
        headers: Mapping[str, str] | None = None,
        tls: Tls | None = None,
    ) -> None:
        super().__init__(url, timeout, token, headers, tls)
        self._transport = transport = _open(self._endpoint)
        try:
            name = self._endpoint.model or only_model(transport.ready_models(self._options))
            self.metadata = transport.metadata(name, self._endpoint.version, self._options)
        except BaseException:
            transport.close()
            raise

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model's one output, or `Outputs` if it has several."""
        request, reader = self._prepare(self.metadata, args, kwargs)
        return reader.result(self._transport.infer(request))

    def infer(self, inputs: Mapping[str, Any]) -> Outputs:
        """Like a call, but always gives `Outputs`, which has the response's parameters."""
        request, reader = self._prepare(self.metadata, (), inputs)
        return reader.outputs(self._transport.infer(request))

    def stream(self, /, *args: Any, **kwargs: Any) -> "Stream":
        """Each response to one request, which is sent when the first is asked for."""
        request, reader = self._prepare(self.metadata, args, kwargs)
        return Stream(_results(self._transport.stream(request), reader))

    def session(self) -> "Session":
        """Many requests and their responses on one gRPC stream."""
        return Session(self)

    def sequence(self, sequence_id: int | str | None = None) -> "Sequence":
        """Calls that share state in the model. The id is random unless it is given."""
        return Sequence(self, sequence_id)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _results(
    replies: Generator[Reply, None, None], reader: ReplyReader
) -> Generator[Any, None, None]:
    with contextlib.closing(replies):
        for reply in replies:
            if has_outputs(reply):
                yield reader.result(reply)


class Stream:
    """An iterator of responses. Closing it, or dropping it, cancels the request."""

    def __init__(self, results: Generator[Any, None, None]) -> None:
        self._results = results

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._results)

    def close(self) -> None:
        self._results.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Session:
    """An iterator of the responses to what is sent. One thread may send while another reads.

    A request that fails raises its error from the iterator, which can then be read further.
    """

    def __init__(self, model: RemoteModel) -> None:
        self._model = model
        self._requests = OpenRequests()
        self._duplex = model._transport.duplex(model._options)

    def send(self, /, *args: Any, **kwargs: Any) -> str:
        """Returns the `request_id` that the responses will have. Waits if the server is behind."""
        return self._send(args, kwargs, {})

    def submit(
        self, inputs: Mapping[str, Any], parameters: Mapping[str, Parameter] | None = None
    ) -> str:
        """Like `send`, with parameters for this one request."""
        return self._send((), inputs, parameters or {})

    def finish(self) -> None:
        """Send no more. The iterator ends after the last response."""
        self._duplex.finish()

    def close(self) -> None:
        """Cancel whatever has not been answered."""
        self._duplex.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Outputs:
        if (reply := self._duplex.receive()) is None:
            raise StopIteration
        return self._requests.read(reply)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], parameters: Mapping[str, Parameter]
    ) -> str:
        request, reader = self._model._prepare(self._model.metadata, args, kwargs)
        request = self._requests.add(request, reader, parameters)
        self._duplex.send(request)
        return request.id


class Sequence(SequenceBase):
    """The first call starts the sequence and `end` ends it, after which it can start again."""

    def __init__(self, model: RemoteModel, sequence_id: int | str | None) -> None:
        super().__init__(sequence_id)
        self._model = model

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._model.options(parameters=self._flags())(*args, **kwargs)
        self._started = True
        return result

    def end(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._model.options(parameters=self._flags(end=True))(*args, **kwargs)
        self._started = False
        return result
