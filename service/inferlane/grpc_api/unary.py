"""`ModelInfer`."""

import asyncio

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Catalog, Response
from inferlane.grpc_api import requests, responses
from inferlane.grpc_api.status import Context, abort


class UnaryInference:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    async def handle(self, data: bytes, context: Context) -> bytes:
        try:
            return await self._infer(data)
        except InferenceError as error:
            await abort(context, error.with_traceback(None))

    async def _infer(self, data: bytes) -> bytes:
        message = requests.parse(data)
        model = self._catalog.find(message.model_name, message.model_version)
        if model.spec.decoupled:
            raise InferenceError(
                Code.UNSUPPORTED,
                "ModelInfer RPC doesn't support models with decoupled transaction policy; "
                f"call '{model.spec.name}' through ModelStreamInfer",
            )
        request = requests.to_request(message)
        del message  # it holds a copy of every tensor
        answer: asyncio.Future[Response] = asyncio.get_running_loop().create_future()
        call = model.submit(request, lambda response: _resolve(answer, response))
        try:
            response = await answer
        except asyncio.CancelledError:  # the client left, or its deadline passed
            call.cancel()
            raise
        if error := response.error:
            raise InferenceError(error.code, error.message)
        return responses.encode_unary(model.spec, request.id, response)


def _resolve(answer: asyncio.Future[Response], response: Response) -> None:
    if not answer.done():
        answer.set_result(response)
