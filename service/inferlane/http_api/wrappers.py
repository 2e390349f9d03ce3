"""What looks at an HTTP request before its body is read. Each is there only if it is needed."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

from aiohttp import web

from inferlane.api.access import CHALLENGE, HEADER, Access, Need
from inferlane.api.observing import note_headers
from inferlane.api.service import Service
from inferlane.core.errors import Code, InferenceError
from inferlane.http_api.routes import Match
from inferlane.http_api.status import refusal

Handle: TypeAlias = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


def wrapped(
    handle: Handle, service: Service, route_of: Callable[[web.BaseRequest], Match]
) -> Handle:
    if service.observer:
        handle = _noting_headers(handle)
    return _guarded(handle, service.access, route_of) if service.access else handle


def _noting_headers(handle: Handle) -> Handle:
    async def note(http: web.BaseRequest) -> web.StreamResponse:
        note_headers(lambda name: http.headers.get(name, ""))
        return await handle(http)

    return note


def _guarded(
    handle: Handle, access: Access, route_of: Callable[[web.BaseRequest], Match]
) -> Handle:
    def need(http: web.BaseRequest) -> Need:
        try:
            route, _ = route_of(http)
        except InferenceError:  # which paths exist is not for strangers to learn
            return Need.USE
        return Need.NOTHING if route.is_probe else Need.CONTROL if route.is_control else Need.USE

    async def check(http: web.BaseRequest) -> web.StreamResponse:
        error = access.admit(need(http), http.headers.get(HEADER, ""))
        if error is None:
            return await handle(http)
        response = refusal(error)
        if error.code is Code.UNAUTHENTICATED:
            response.headers.update(CHALLENGE)
        return response

    return check
