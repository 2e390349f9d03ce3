"""What the routes that infer need from the server."""

import functools
import re
from typing import NamedTuple

from aiohttp import web

from inferlane.api import inference, parameters
from inferlane.api.answers import Answers
from inferlane.api.inference import Extras
from inferlane.api.service import Service
from inferlane.core.hosting import PEER, Headers
from inferlane.core.request import Request, Servable
from inferlane.http_api.bodies import Bodies


class Gateway(NamedTuple):
    service: Service
    bodies: Bodies
    forward_pattern: re.Pattern[str] | None

    def find(self, name: str, version: str) -> Servable:
        return self.service.catalog.find(name, version)

    def submit(
        self, http: web.BaseRequest, model: Servable, request: Request, extras: Extras | None = None
    ) -> Answers:
        if self.forward_pattern:
            # aiohttp's own names are respelled, and of a type that cannot go to a worker.
            headers = (
                (k.decode("latin-1"), v.decode(errors="replace")) for k, v in http.raw_headers
            )
            request.parameters |= parameters.forwarded(self.forward_pattern, headers)
        if model.spec.reads_headers and not request.headers:
            request.headers = headers_of(http)
        submit = functools.partial(inference.submit, model, request, extras, self.service.regions)
        return Answers(submit, self.bodies.stall_seconds)


def headers_of(http: web.BaseRequest) -> Headers:
    given = ((k.decode("latin-1").lower(), v.decode("latin-1")) for k, v in http.raw_headers)
    return ((PEER, http.remote or ""), *(header for header in given if header[0][:1] != ":"))
