"""The asyncio client."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from inferlane_client._base import ModelBase, OpenRequests, SequenceBase, has_outputs, only_model
from inferlane_client._endpoint import Endpoint, Tls
from inferlane_client._errors import Cancelled, InvalidRequest
from inferlane_client._messages import ModelMetadata, Parameter
from inferlane_client._outputs import Outputs

if TYPE_CHECKING:
    from inferlane_client._grpc_async import AsyncGrpcTransport, Duplex
    from inferlane_client._http_async import AsyncHttpTransport

_Transport: TypeAlias = "AsyncGrpcTransport | AsyncHttpTransport"


def _open(endpoint: Endpoint) -> _Transport:
    # Imported late, so that a program loads only the library that it uses.
    if endpoint.is_grpc:
        from inferlane_client._grpc_async import AsyncGrpcTransport

        return AsyncGrpcTransport(endpoint)
    from inferlane_client._http_async import AsyncHttpTransport

    return AsyncHttpTransport(endpoint)


class _Connection:
    """The state that a model shares with the copies that `options` returns."""

    transport: "_Transport | None" = None
    metadata: ModelMetadata | None = None
    is_closed = False


class AsyncRemoteModel(ModelBase):
    """`RemoteModel` for asyncio. It connects at its first use, and stays with that event loop.

    Cancelling a task cancels its request.
    """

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
        self._connection = _Connection()

    @property
    def metadata(self) -> ModelMetadata:
        if self._connection.metadata is None:
            raise InvalidRequest("the metadata is known after a call, or inside `async with`")
        return self._connection.metadata

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model's one output, or `Outputs` if it has several."""
        transport = await self._connect()
        request, reader = self._prepare(self.metadata, args, kwargs)
        return reader.result(await transport.infer(request))

    async def infer(self, inputs: Mapping[str, Any]) -> Outputs:
        """Like a call, but always gives `Outputs`, which has the response's parameters."""
        transport = await self._connect()
        request, reader = self._prepare(self.metadata, (), inputs)
        return reader.outputs(await transport.infer(request))

    def stream(self, /, *args: Any, **kwargs: Any) -> "AsyncStream":
        """Each response to one request, which is sent when the first is asked for."""
        return AsyncStream(self._results(args, kwargs))

    @contextlib.asynccontextmanager
    async def session(self) -> AsyncIterator["AsyncSession"]:
        """Many requests and their responses on one gRPC stream. Leaving cancels what is open."""
        duplex = (await self._connect()).duplex(self._options)
        try:
            yield AsyncSession(self, duplex)
        finally:
            duplex.cancel()

    def sequence(self, sequence_id: int | str | None = None) -> "AsyncSequence":
        """Calls that share state in the model. The id is random unless it is given."""
        return AsyncSequence(self, sequence_id)

    async def aclose(self) -> None:
        self._connection.is_closed = True
        if self._connection.transport:
            await self._connection.transport.close()

    async def __aenter__(self) -> Self:
        try:
            await self._connect()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _connect(self) -> _Transport:
        connection, endpoint = self._connection, self._endpoint
        if connection.is_closed:
            raise Cancelled("the client has been closed")
        transport = connection.transport = connection.transport or _open(endpoint)
        if connection.metadata is None:
            name = endpoint.model or only_model(await transport.ready_models(self._options))
            connection.metadata = await transport.metadata(name, endpoint.version, self._options)
        return transport

    async def _results(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> AsyncGenerator[Any, None]:
        transport = await self._connect()
        request, reader = self._prepare(self.metadata, args, kwargs)
        async with contextlib.aclosing(transport.stream(request)) as replies:
            async for reply in replies:
                if has_outputs(reply):
                    yield reader.result(reply)


class AsyncStream:
    """An asynchronous iterator of responses. Closing it, or dropping it, cancels the request."""

    def __init__(self, results: AsyncGenerator[Any, None]) -> None:
        self._results = results

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        return await anext(self._results)

    async def aclose(self) -> None:
        await self._results.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


class AsyncSession:
    """`Session` for asyncio. Several tasks may send while one reads."""

    def __init__(self, model: AsyncRemoteModel, duplex: "Duplex") -> None:
        self._model = model
        self._requests = OpenRequests()
        self._duplex = duplex

    async def send(self, /, *args: Any, **kwargs: Any) -> str:
        """Returns the `request_id` that the responses will have. Waits if the server is behind."""
        return await self._send(args, kwargs, {})

    async def submit(
        self, inputs: Mapping[str, Any], parameters: Mapping[str, Parameter] | None = None
    ) -> str:
        """Like `send`, with parameters for this one request."""
        return await self._send((), inputs, parameters or {})

    async def finish(self) -> None:
        """Send no more. The iterator ends after the last response."""
        await self._duplex.finish()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Outputs:
        if (reply := await self._duplex.receive()) is None:
            raise StopAsyncIteration
        return self._requests.read(reply)

    async def _send(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], parameters: Mapping[str, Parameter]
    ) -> str:
        request, reader = self._model._prepare(self._model.metadata, args, kwargs)
        request = self._requests.add(request, reader, parameters)
        await self._duplex.send(request)
        return request.id


class AsyncSequence(SequenceBase):
    """The first call starts the sequence and `end` ends it, after which it can start again."""

    def __init__(self, model: AsyncRemoteModel, sequence_id: int | str | None) -> None:
        super().__init__(sequence_id)
        self._model = model

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = await self._model.options(parameters=self._flags())(*args, **kwargs)
        self._started = True
        return result

    async def end(self, /, *args: Any, **kwargs: Any) -> Any:
        result = await self._model.options(parameters=self._flags(end=True))(*args, **kwargs)
        self._started = False
        return result
