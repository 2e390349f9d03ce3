"""Asks each HTTP request for its token, before its body is read."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

from aiohttp import web

from inferlane.api.access import CHALLENGE, HEADER, Access, Need
from inferlane.core.errors import Code, InferenceError
from inferlane.http_api.routes import Match
from inferlane.http_api.status import refusal

Handle: TypeAlias = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


def guarded(handle: Handle, access: Access, route_of: Callable[[web.BaseRequest], Match]) -> Handle:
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
