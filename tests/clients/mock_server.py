"""A v2 server that wants TLS and a token, and whose models return what they are sent."""

import asyncio
import contextlib
import json
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from aiohttp import web

from inferlane_protocol import inference_pb2 as pb
from inferlane_protocol import inference_pb2_grpc as stubs

TOKEN = "s3cret"
JSON_SIZE = "Inference-Header-Content-Length"


def _metadata(name):
    """A model's name is its platform."""
    given = {"name": "request", "datatype": "BYTES", "shape": [1]}
    if name == "python":
        given = {"name": "half", "datatype": "BF16", "shape": [-1]}
    return {"name": name, "platform": name, "inputs": [given], "outputs": [_mirrored(given)]}


def _mirrored(tensor):
    return {**tensor, "name": tensor["name"].replace("request", "response")}


class _Servicer(stubs.GRPCInferenceServiceServicer):
    def _authorize(self, context):
        if dict(context.invocation_metadata()).get("authorization") != f"Bearer {TOKEN}":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is wrong")

    def ModelMetadata(self, request, context):
        self._authorize(context)
        return pb.ModelMetadataResponse(**_metadata(request.name))

    def ModelInfer(self, request, context):
        self._authorize(context)
        response = pb.ModelInferResponse(id=request.id, parameters=request.parameters)
        for tensor in request.inputs:
            fields = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
            response.outputs.add(**_mirrored(fields))
        if "typed" in request.parameters:
            response.outputs[0].contents.int64_contents.extend([7, 8])
        else:
            response.raw_output_contents.extend(request.raw_input_contents)
        return response

    def ModelStreamInfer(self, requests, context):
        for request in requests:
            yield pb.ModelStreamInferResponse(infer_response=self.ModelInfer(request, context))


async def _handle(request):
    if request.headers.get("Authorization") != f"Bearer {TOKEN}":
        return web.json_response({"error": "the token is wrong"}, status=401)
    name, _, action = request.path.partition("/v2/models/")[2].partition("/")
    if name == "page":
        return web.Response(text="<html>")
    if name == "moved":
        raise web.HTTPFound("/v2/models/python")
    if action != "infer":
        return web.json_response(_metadata(name))
    body, size = await request.read(), int(request.headers[JSON_SIZE])
    document = json.loads(body[:size])
    if "typed" in document["parameters"]:
        output = {**document["inputs"][0], "parameters": {}, "data": [7, 8]}
        return web.json_response({"outputs": [output]})
    outputs = list(map(_mirrored, document["inputs"]))
    head = json.dumps({"outputs": outputs, "parameters": document["parameters"]}).encode()
    return web.Response(body=head + body[size:], headers={JSON_SIZE: str(len(head))})


@contextlib.contextmanager
def serve_grpc(authority, certificate, *, mutual):
    server = grpc.server(ThreadPoolExecutor(4))
    stubs.add_GRPCInferenceServiceServicer_to_server(_Servicer(), server)
    pair = certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()
    credentials = grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), mutual)
    port = server.add_secure_port("127.0.0.1:0", credentials)
    server.start()
    try:
        yield f"grpcs://127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


@contextlib.contextmanager
def serve_http(authority, certificate, *, mutual):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate.configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED if mutual else ssl.CERT_NONE

    async def start():
        runner = web.ServerRunner(web.Server(_handle), shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
        return runner

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    runner = asyncio.run_coroutine_threadsafe(start(), loop).result()
    try:
        yield f"https://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
