"""`ModelInfer`."""

import asyncio
import functools

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Catalog, Response
from inferlane.grpc_api import requests, responses
from inferlane.grpc_api.status import Context, abort


class UnaryInference:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._loop = asyncio.get_running_loop()

    async def handle(self, data: bytes, context: Context) -> bytes:
        answer: asyncio.Future[Response] = self._loop.create_future()
        try:
            header, request = requests.read(requests.parse(data))
            model = self._catalog.find(header.model, header.version)
            if model.spec.decoupled:
                raise InferenceError(
                    Code.UNSUPPORTED,
                    "ModelInfer RPC doesn't support models with decoupled transaction policy; "
                    f"call '{model.spec.name}' through ModelStreamInfer",
                )
            call = model.submit(request, functools.partial(_resolve, answer))
        except InferenceError as error:
            await abort(context, error.with_traceback(None))
        try:
            response = await answer
        except asyncio.CancelledError:  # the client left, or its deadline passed
            call.cancel()
            raise
        if response.error:
            await abort(context, response.error)
        return responses.encode_unary(model.spec, request.id, response)


def _resolve(answer: asyncio.Future[Response], response: Response) -> None:
    if not answer.done():
        answer.set_result(response)
