"""The routes `/v1/completions` and `/v1/chat/completions`."""

import asyncio
import contextlib
from collections.abc import Callable

from aiohttp import web

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Demand
from inferlane.core.text_models import GENERATE
from inferlane.server.transports.http.bodies import compressed
from inferlane.server.transports.http.content import Content
from inferlane.server.transports.http.gateway import Gateway
from inferlane.server.transports.http.openai import models
from inferlane.server.transports.http.openai.answers import Answer, event
from inferlane.server.transports.http.openai.calls import Calls
from inferlane.server.transports.http.openai.errors import error_document
from inferlane.server.transports.http.openai.prompts import Generation
from inferlane.server.transports.http.status import EVENTS, JSON, OUT_OF_TIME


async def complete(
    read: Callable[[bytes], Generation], gateway: Gateway, http: web.BaseRequest, data: bytes
) -> web.StreamResponse | Content:
    asked = await gateway.offloader.read(nbytes := len(data), read, data)
    del data
    async with gateway.service.catalog.holding(asked.model, Demand(nbytes)):
        model = await models.find(gateway, asked.model, GENERATE)
        answer, headers = Answer(model.spec.name, asked), models.version_header(gateway, model)
        with Calls(gateway, http, model, asked.params) as calls:
            for index, request in enumerate(asked.requests()):
                calls.submit(index, request)
            if asked.stream:
                return await _stream(gateway, http, calls, answer, headers)
            responses = []
            while calls.unfinished:
                responses += await calls.take()
    return await compressed(http, answer.whole(responses), {**JSON, **headers})


async def _stream(
    gateway: Gateway, http: web.BaseRequest, calls: Calls, answer: Answer, headers: dict[str, str]
) -> web.StreamResponse:
    # The status waits until the model has accepted every prompt, so that a refusal is a 400.
    # Those that have begun are read meanwhile, since the others may wait for them to end.
    first = bytearray()
    while not answer.has_every_prompt_begun:
        first += answer.events(await calls.take())
    stream = web.StreamResponse(headers={**EVENTS, **headers})
    gateway.origins.share(http, stream)
    with contextlib.suppress(ConnectionError):  # the client left, which cancels the calls
        await stream.prepare(http)
        try:
            await stream.write(first)
            while calls.unfinished:
                await stream.write(answer.events(await calls.take()))
            await stream.write(answer.last_events())
        except InferenceError as error:
            calls.close()
            await stream.write(event(error_document(error)))
        except asyncio.CancelledError:
            if gateway.service.catalog.closing:
                await _say_stopped(stream)
            raise
    return stream


async def _say_stopped(stream: web.StreamResponse) -> None:
    """It does not wait for the client to read, since the server is out of time."""
    with contextlib.suppress(ConnectionError, TimeoutError):
        async with asyncio.timeout(0):
            await stream.write(event(error_document(InferenceError(Code.UNAVAILABLE, OUT_OF_TIME))))
