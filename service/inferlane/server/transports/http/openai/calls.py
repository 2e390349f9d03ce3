"""The requests to a model that one HTTP call is made of."""

import contextlib
from collections.abc import Mapping

from aiohttp import web

from inferlane.core.errors import Refusal
from inferlane.core.request import Request, Response, Servable
from inferlane.server.transports.http.gateway import Gateway
from inferlane.server.transports.http.openai import errors
from inferlane.server.transports.response_queue import ResponseQueue

_MAX_TAKEN = 256  # at once, so that what a slow client has not read stays in the queues' windows


class Calls(contextlib.ExitStack):
    """Leaving the `with` block cancels those that are unfinished. Methods raise InferenceError."""

    def __init__(
        self, gateway: Gateway, http: web.BaseRequest, model: Servable, params: Mapping[str, str]
    ) -> None:
        """`params` has the caller's names for the model's inputs and parameters."""
        super().__init__()
        self._gateway = gateway
        self._http = http
        self._model = model
        self._params = params
        self._queues: dict[int, ResponseQueue] = {}

    @property
    def unfinished(self) -> int:
        return len(self._queues)

    def submit(self, index: int, request: Request) -> None:
        queue = self._gateway.submit(self._http, self._model, request)
        self._queues[index] = self.enter_context(queue)

    async def take(self, *, with_refusals: bool = False) -> list[tuple[int, Response]]:
        """The responses that are ready, at least one, each with the index of its request.

        A request's error is raised only when the responses before it have been taken.
        """
        await ResponseQueue.wait_for_any(self._queues.values())
        taken: list[tuple[int, Response]] = []
        share = _MAX_TAKEN // len(self._queues) or 1
        for index, queue in list(self._queues.items()):
            for _ in range(share):
                if not queue.has_next() or (taken and queue.peek().error):
                    break
                response = await queue.next()
                if not (with_refusals and isinstance(response.error, Refusal)):
                    errors.check(response, self._params)
                taken.append((index, response))
                if response.final:
                    del self._queues[index]
        return taken
