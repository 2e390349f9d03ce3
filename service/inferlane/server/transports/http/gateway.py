"""What the routes need from the server."""

import asyncio
import functools
import re
from typing import NamedTuple

from aiohttp import web

from inferlane.core.request import PEER, Metadata, Request, Response, Servable
from inferlane.server.api import inference, parameters
from inferlane.server.api.inference import Extensions
from inferlane.server.api.service import Service
from inferlane.server.transports.http.bodies import BodyReader
from inferlane.server.transports.http.offload import Offloader
from inferlane.server.transports.http.origins import Origins
from inferlane.server.transports.response_queue import ResponseQueue


class Gateway(NamedTuple):
    service: Service
    bodies: BodyReader
    offloader: Offloader
    origins: Origins
    forward_pattern: re.Pattern[str] | None

    def submit(self, http: web.BaseRequest, model: Servable, request: Request) -> ResponseQueue:
        self._add_headers(http, model, request)
        return ResponseQueue(functools.partial(model.submit, request), self.bodies.stall_seconds)

    async def call(
        self,
        http: web.BaseRequest,
        model: Servable,
        request: Request,
        extensions: Extensions | None,
    ) -> Response:
        """For a model that is not decoupled. Its one response needs no queue."""
        self._add_headers(http, model, request)
        answer: asyncio.Future[Response] = asyncio.get_running_loop().create_future()

        def deliver(response: Response) -> None:
            if not answer.done():
                answer.set_result(response)

        call = inference.submit(model, request, extensions, self.service.regions, deliver)
        try:
            return await answer
        except asyncio.CancelledError:
            call.cancel()
            raise

    def _add_headers(self, http: web.BaseRequest, model: Servable, request: Request) -> None:
        if self.forward_pattern:
            # Raw, since aiohttp changes the names' case and gives a type that workers lack.
            headers = (
                (k.decode("latin-1"), v.decode(errors="replace")) for k, v in http.raw_headers
            )
            forwarded = parameters.forwarded(self.forward_pattern, headers)
            request.amend(parameters=request.header.parameters | forwarded)
        if model.spec.signature.reads_metadata and not request.header.metadata:
            request.amend(metadata=metadata_of(http))


def metadata_of(http: web.BaseRequest) -> Metadata:
    given = ((k.decode("latin-1").lower(), v.decode("latin-1")) for k, v in http.raw_headers)
    return ((PEER, http.remote or ""), *(header for header in given if header[0][:1] != ":"))
