"""Shows an exchange to FastAPI, for the parts of a script that are written against it."""

import asyncio
import copy
import inspect
import io
import json
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any
from urllib.parse import unquote

from fastapi import Depends, FastAPI, Request, Response
from pydantic import BaseModel
from starlette.datastructures import UploadFile

from inferlane.worker.runtimes.hosted import documents
from inferlane.worker.runtimes.hosted.errors import StatusError
from inferlane.worker.runtimes.hosted.exchange import Exchange, RawResponse

Message = MutableMapping[str, Any]


class RequestReader:
    """Has FastAPI run a script's `authorize` or parse its payload, through an empty route."""

    def __init__(self, path: str, *, guard: Any = None, annotation: Any = None) -> None:
        async def take(connection: Request, request: Any = None) -> Response:
            connection.scope["inferlane_taken"].append(_kept_open(request))
            return Response()

        kinds = {"connection": Request, **({"request": annotation} if annotation else {})}
        vars(take)["__signature__"] = inspect.Signature(
            [
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=kind)
                for name, kind in kinds.items()
            ]
        )
        self._path = path
        self._app = FastAPI(openapi_url=None)
        dependencies = [Depends(guard)] if guard else []
        self._app.add_api_route(
            "/{_:path}", take, methods=["GET", "POST", "OPTIONS"], dependencies=dependencies
        )

    async def read(self, exchange: Exchange) -> Any:
        """The payload. Raises StatusError, with what FastAPI would have answered."""
        taken: list[Any] = []
        answer = await rendered(self._app, exchange, self._path, inferlane_taken=taken)
        if taken:
            return taken[0]
        headers = {name: value for name, value in answer.headers if not name.startswith("content-")}
        raise StatusError(answer.status, json.loads(answer.body or b"{}").get("detail"), headers)


def _kept_open(value: Any) -> Any:
    """FastAPI closes a form's files as soon as the route has answered."""
    if isinstance(value, UploadFile):
        kept = copy.copy(value)
        value.file = io.BytesIO()
        return kept
    if isinstance(value, BaseModel):
        return value.model_copy(update={key: _kept_open(item) for key, item in value})
    return list(map(_kept_open, value)) if isinstance(value, list) else value


async def form(exchange: Exchange) -> Any:
    return await Request(scope_of(exchange, ""), receiver(exchange)).form()


def scope_of(exchange: Exchange, own_path: str) -> Message:
    path, _, query = (exchange.path or own_path).partition("?")
    headers = dict(exchange.headers)
    if not exchange.is_http:
        headers["content-type"] = documents.JSON_TYPE
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        "scheme": "http",
        "method": exchange.method or "POST",
        "path": unquote(path),
        "query_string": query.encode(),
        "headers": [(k.encode(), v.encode("latin-1", "replace")) for k, v in headers.items()],
        "client": exchange.peer,
    }


def receiver(exchange: Exchange) -> Callable[[], Awaitable[Message]]:
    is_read = False

    async def receive() -> Message:
        nonlocal is_read
        if is_read:  # the only later message is a disconnect, which is never sent
            await asyncio.Event().wait()
        is_read = True
        body = exchange.body if exchange.is_whole else documents.dumps(exchange.document())
        return {"type": "http.request", "body": body}

    return receive


async def rendered(app: Any, exchange: Exchange, path: str, **scope: Any) -> RawResponse:
    """What an ASGI app, or a `Response`, answers to the exchange."""
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    await app({**scope_of(exchange, path), **scope}, receiver(exchange), send)
    headers = tuple((k.decode("latin-1"), v.decode("latin-1")) for k, v in sent[0]["headers"])
    body = b"".join(part.get("body", b"") for part in sent[1:])
    return RawResponse(body, sent[0]["status"], headers)
