"""`ModelInfer`."""

import asyncio
import functools

from inferlane.api import inference
from inferlane.core.errors import InferenceError
from inferlane.core.request import Response
from inferlane.grpc_api import requests, responses, typed_contents
from inferlane.grpc_api.gateway import Gateway
from inferlane.grpc_api.status import Context, abort


class UnaryInference:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._loop = asyncio.get_running_loop()

    async def handle(self, data: bytes, context: Context) -> bytes:
        gateway = self._gateway
        answer: asyncio.Future[Response] = self._loop.create_future()
        try:
            header, request = requests.read(requests.parse(data), gateway.forwarded(context))
            model = gateway.catalog.find(header.model, header.version)
            inference.require_one_answer(model, "ModelInfer RPC", "ModelStreamInfer")
            if model.spec.reads_headers:
                request.headers = gateway.headers(context)
            deliver = functools.partial(_resolve, answer)
            call = inference.submit(model, request, header.extras, gateway.regions, deliver)
        except InferenceError as error:
            await abort(context, error.with_traceback(None))
        try:
            response = await answer
        except asyncio.CancelledError:  # the client left, or its deadline passed
            call.cancel()
            raise
        if response.error:
            await abort(context, response.error)
        encoded = responses.encode_unary(model.spec, request.id, response)
        return typed_contents.unary(encoded) if header.wants_typed else encoded


def _resolve(answer: asyncio.Future[Response], response: Response) -> None:
    if not answer.done():
        answer.set_result(response)
