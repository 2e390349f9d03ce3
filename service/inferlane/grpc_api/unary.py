"""`ModelInfer`."""

import asyncio
import functools

from inferlane.api import inference
from inferlane.api.intake import Intake
from inferlane.core.errors import InferenceError
from inferlane.core.request import Request, Response
from inferlane.grpc_api import requests, responses, typed_contents
from inferlane.grpc_api.gateway import Gateway
from inferlane.grpc_api.status import Context, abort


class UnaryInference:
    """It is registered as taking a stream, since gRPC then waits to be asked for the message."""

    def __init__(self, gateway: Gateway) -> None:
        self._intake = Intake()
        self._gateway = gateway
        self._loop = asyncio.get_running_loop()

    async def handle(self, messages: object, context: Context) -> bytes:
        gateway, intake, data = self._gateway, self._intake, b""
        peer = None
        era = intake.try_enter() or await intake.enter(peer := context.peer())
        try:
            data = await context.read() or b""
        finally:
            intake.leave(era, len(data), peer)
        answer: asyncio.Future[Response] = self._loop.create_future()
        try:
            header, request = requests.read(*requests.parse(data), gateway.forwarded(context))
            data = b""  # the queue counts only the tensors
            model = gateway.catalog.find(header.model, header.version)
            inference.require_one_answer(model, "ModelInfer RPC", "ModelStreamInfer")
            if model.spec.reads_headers:
                request.headers = gateway.headers(context)
            deliver = functools.partial(_resolve, answer)
            call = inference.submit(model, request, header.extras, gateway.regions, deliver)
        except InferenceError as error:
            data, request = b"", Request([])  # gRPC keeps this frame for a while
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
