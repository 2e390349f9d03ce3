"""HTTP, for asyncio."""

import contextlib
import io
import json
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from typing import Any, NoReturn, TypeVar
from urllib.parse import quote

import aiohttp

from inferlane_client import _http_events as events
from inferlane_client import _http_wire as wire
from inferlane_client._endpoint import Endpoint, Tls
from inferlane_client._errors import (
    Cancelled,
    DeadlineExceeded,
    InvalidRequest,
    RemoteError,
    Unavailable,
    Unsupported,
)
from inferlane_client._messages import ModelMetadata, Options, Reply, Request

_T = TypeVar("_T")

NO_SESSIONS = "a session sends while it receives, which needs a grpc:// or grpcs:// URL"
_JSON = {"content-type": "application/json"}


class AsyncHttpTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        tls = endpoint.tls
        self._root = f"{'https' if tls else 'http'}://{endpoint.address}{endpoint.prefix}/v2"
        self._server_name = tls.server_name if tls else None
        self._config: dict[str, Any] | None = None
        # With a limit, long streams would keep other calls waiting.
        connector = aiohttp.TCPConnector(limit=0, ssl=_context(tls) if tls else True)
        self._session = aiohttp.ClientSession(
            connector=connector, skip_auto_headers=["Accept-Encoding"]
        )

    async def call(
        self, path: str, options: Options, read: Callable[[bytes], _T], body: bytes = b""
    ) -> _T:
        """GET the path, or POST the body if there is one, and give the answer to `read`."""
        async with self._request(path, options, body) as response:
            return read(await response.read())

    async def ready_models(self, options: Options) -> list[str]:
        return await self.call("/repository/index", options, wire.read_index, b'{"ready":true}')

    async def metadata(self, name: str, version: str, options: Options) -> ModelMetadata:
        return await self.call(model_path(name, version), options, wire.read_metadata)

    async def infer(self, request: Request) -> Reply:
        path = model_path(request.model.name, request.version) + "/infer"
        async with self._request(path, request.options, *wire.write(request)) as response:
            return wire.read(await response.read(), response.headers.get(wire.JSON_SIZE_HEADER))

    async def stream(self, request: Request) -> AsyncGenerator[Reply, None]:
        path, options = model_path(request.model.name, request.version), request.options
        if self._config is None:
            async with self._request(f"{path}/config", options) as response:
                self._config = dict(json.loads(await response.read()))
        if not self._config.get("model_transaction_policy", {}).get("decoupled"):
            yield await self.infer(request)
            return
        reader = events.EventReader(request, bool(self._config.get("max_batch_size")))
        async with self._request(
            f"{path}/generate_stream", options, events.write(request)
        ) as response:
            async for event in events.split(response.content.iter_any()):
                yield reader.read(event)

    def duplex(self, options: Options) -> NoReturn:
        raise Unsupported(NO_SESSIONS)

    async def close(self) -> None:
        await self._session.close()

    @contextlib.asynccontextmanager
    async def _request(
        self, path: str, options: Options, body: bytes = b"", headers: Mapping[str, str] = _JSON
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving before the end of the answer drops the connection, which cancels the request."""
        url = self._root + path
        try:
            async with self._session.request(
                "POST" if body else "GET",
                url,
                data=io.BytesIO(body) if len(body) > 1 << 20 else body or None,
                headers={**options.headers, **headers},
                timeout=aiohttp.ClientTimeout(total=options.timeout, sock_connect=20),
                allow_redirects=False,  # the headers may be secrets
                server_hostname=self._server_name,
            ) as response:
                if response.status != 200:
                    raise wire.to_error(response.status, await response.read())
                yield response
        except RemoteError:
            raise
        except aiohttp.ClientError as error:
            if self._session.closed:
                raise Cancelled("the client has been closed") from None
            raise Unavailable(f"{url}: {error or type(error).__name__}") from None
        except TimeoutError:
            raise DeadlineExceeded(f"{url} did not finish in {options.timeout} s") from None
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            raise RemoteError(f"the answer from {url} is not the v2 protocol's") from error


def model_path(name: str, version: str) -> str:
    return f"/models/{quote(name, safe='')}" + (f"/versions/{version}" if version else "")


def _context(tls: Tls) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca_file)
        if tls.cert_file:
            context.load_cert_chain(tls.cert_file, tls.key_file)
    except OSError as error:
        raise InvalidRequest(f"the TLS files cannot be used: {error}") from None
    return context
