"""`ModelInfer`."""

import asyncio
import functools

from inferlane.core.errors import InferenceError
from inferlane.core.request import Demand, Request, Response
from inferlane.server.api import inference
from inferlane.server.transports.grpc import requests, responses, typed_contents
from inferlane.server.transports.grpc.gateway import Gateway
from inferlane.server.transports.grpc.messages import COMPRESSED_STARTS, inflated
from inferlane.server.transports.grpc.status import Context, abort
from inferlane.server.transports.intake import Intake


class UnaryInference:
    """Registered as client-streaming, so that gRPC reads the message only when we ask for it."""

    def __init__(self, gateway: Gateway, intake: Intake) -> None:
        self._intake = intake
        self._gateway = gateway
        self._loop = asyncio.get_running_loop()

    async def handle(self, messages: object, context: Context) -> bytes:
        gateway, intake, data = self._gateway, self._intake, b""
        peer = None
        ticket = intake.try_enter() or await intake.enter(peer := context.peer())
        try:
            data = await context.read() or b""
            if data[:1] in COMPRESSED_STARTS:
                data = await inflated(data, gateway.max_inflated_bytes)
        except InferenceError as error:
            await abort(context, error)
        finally:
            intake.leave(ticket, len(data), peer)
        answer: asyncio.Future[Response] = self._loop.create_future()
        try:
            layout, request = requests.read(*requests.parse(data), gateway.forwarded(context))
            data = b""  # free it now, since the queue's byte limit counts only the tensors
            if gateway.catalog.on_demand:
                await gateway.catalog.bring_in(layout.model, Demand.of(request))
            model = gateway.catalog.find(layout.model, layout.version)
            inference.refuse_decoupled(model, "ModelInfer RPC", "ModelStreamInfer")
            if model.spec.signature.reads_metadata:
                request.amend(metadata=gateway.metadata(context))
            deliver = functools.partial(_resolve, answer)
            call = inference.submit(model, request, layout.extensions, gateway.regions, deliver)
        except InferenceError as error:
            data, request = b"", Request([])  # free them, since gRPC keeps this frame for a while
            await abort(context, error.with_traceback(None))
        try:
            response = await answer
        except asyncio.CancelledError:  # the client left, or its deadline passed
            call.cancel()
            raise
        if response.error:
            await abort(context, response.error)
        encoded = responses.encode_unary(model.spec, request.header.id, response)
        return typed_contents.unary(encoded) if layout.wants_typed else encoded


def _resolve(answer: asyncio.Future[Response], response: Response) -> None:
    if not answer.done():
        answer.set_result(response)
