"""Implements `Adapter` for one `LitAPI`."""

import asyncio
import functools
import inspect
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Any

from fastapi import Response
from pydantic import TypeAdapter

from inferlane.core.signature import Signature
from inferlane.worker.runtimes.base import Config, Instance, Services
from inferlane.worker.runtimes.hosted import documents, script
from inferlane.worker.runtimes.hosted.errors import StatusError
from inferlane.worker.runtimes.hosted.exchange import JSON_INPUT, JSON_OUTPUT, Exchange
from inferlane.worker.runtimes.hosted.hooks import HookRunner
from inferlane.worker.runtimes.litapi import asgi, openai, payloads
from inferlane.worker.runtimes.litapi.capture import CapturedApi, capture
from inferlane.worker.runtimes.litapi.observers import Observers
from inferlane.worker.runtimes.litapi.pipeline import Entry, Pipeline

_CHAT, _EMBEDDING = "OpenAISpec", "OpenAIEmbeddingSpec"
_REQUEST_CLASSES = {_CHAT: "ChatCompletionRequest", _EMBEDDING: "EmbeddingRequest"}


class LitAdapter:
    error_key = "detail"

    _pipeline: Pipeline

    def __init__(self, instance: Instance, services: Services, config: Config) -> None:
        script.prepare_process(instance, config)
        self._instance = instance
        warn = functools.partial(services.log, logging.WARNING)
        self._all = capture(Path(instance.file), config, warn)
        captured: CapturedApi = script.chosen(self._all, config)
        self._captured, api = captured, captured.api
        self.runner = HookRunner(instance.name, overlap=bool(api.enable_async))
        self.streams = bool(api.stream)
        self._observers = Observers(captured, services.log)
        self._max_batch = int(captured.setting("max_batch_size"))
        self._style, self._classes = _style_of(captured.spec)
        if self._style == _CHAT:
            openai.check_chat_hooks(api)
        self._payloads = payloads.Payloads(self._request_type(), captured.path, self.runner)
        is_modelled = not (self.streams or self._style)
        response_type = payloads.response_type(api.encode_response) if is_modelled else None
        self._response_model = TypeAdapter(response_type) if response_type else None
        fields = {} if self._style else self._payloads.fields
        self.inputs = fields or JSON_INPUT
        modelled = payloads.fields_of(response_type) if fields else {}
        self.outputs = modelled or JSON_OUTPUT
        guard = _guard_of(captured)
        self._guard = asgi.RequestReader(captured.path, guard=guard) if guard else None
        self.signature = self._signature()
        self._active = 0

    @property
    def health(self) -> Callable[[], object] | None:
        hook: Callable[[], object] | None = getattr(self._captured.api, "health", None)
        return None if getattr(hook, "__module__", "") == "litserve.api" else hook

    def set_up(self) -> None:
        api, device = self._captured.api, self._device()
        os.environ["LITSERVE_WORKER_ID"] = self._instance.name.rpartition("_")[2]
        self._observers.start()
        self._observers.of_api("on_before_setup")
        self.runner.finished(api.setup(device))
        api.device = device
        self._observers.of_api("on_after_setup")
        if api.enable_async and api._spec:
            api._spec = api._spec.as_async()
        notify = self._observers.of_api
        self._pipeline = Pipeline(api, self.runner, notify, batches=self._max_batch > 1)

    async def serve(self, exchanges: list[Exchange]) -> None:
        entries, served = [], 0
        for exchange in exchanges:
            try:
                if made := await self._entries(exchange):
                    entries += made
                    served += 1
                    self._active += 1
                    tracked = self._captured.arguments.get("track_requests")
                    active = self._active if tracked else None
                    self._observers.of_server("on_request", active_requests=active)
            except Exception as error:
                exchange.fail(error)
        if self.runner.overlap and self.streams and (task := asyncio.current_task()):
            cancel = functools.partial(task.get_loop().call_soon_threadsafe, task.cancel)
            exchanges[0].task.on_cancel(cancel)  # its generator may be waiting for long
        try:
            for start in range(0, len(entries), self._max_batch):
                await self._pipeline.run(entries[start : start + self._max_batch])
        finally:
            self._active -= served
            for _ in range(served):
                self._observers.of_server("on_response")

    def stop(self) -> None:
        self._observers.stop()

    def _request_type(self) -> Any:
        if self._style:
            return getattr(self._classes, _REQUEST_CLASSES[self._style])
        spec = self._captured.spec
        # Under LitServe, it is a spec's handler that reads the request.
        readers = [handler for _, handler, _ in spec.endpoints[:1]] if spec else []
        readers += [self._captured.api.decode_request, *([spec.decode_request] if spec else [])]
        return next(filter(None, map(payloads.request_type, readers)), None)

    async def _entries(self, exchange: Exchange) -> list[Entry]:
        arguments = self._captured.arguments
        if self._style:
            exchange.error_extras = openai.error_fields
        if self._guard:
            await self.runner.result(self._guard.read(exchange))
        if exchange.method in ("GET", "OPTIONS"):
            exchange.answer(self._information() if exchange.method == "GET" else {})
            return []
        if 0 < arguments["timeout"] < monotonic() - exchange.task.arrived:
            raise StatusError(504, "Request timed out")
        if (limit := arguments.get("max_payload_size")) and exchange.nbytes > limit:
            raise StatusError(413, "Payload too large")
        payload = await self._payloads.read(exchange)
        if self._style == _CHAT:
            return openai.chat_entries(exchange, payload, self._classes)
        if self._style == _EMBEDDING:
            count = openai.embedding_count(payload, batches=self._max_batch > 1)

            async def finish_embedding(output: Any) -> None:
                exchange.answer(openai.embeddings(payload, count, output))

            return [Entry(payload.model_copy(), exchange, finish_embedding)]
        if self.streams:
            return [Entry(payload, exchange, functools.partial(exchange.emit, framed=self._framed))]
        return [Entry(payload, exchange, functools.partial(self._answer, exchange))]

    async def _answer(self, exchange: Exchange, output: Any) -> None:
        if isinstance(output, Response):
            output = await self.runner.result(asgi.rendered(output, exchange, self._captured.path))
        elif self._response_model:
            output = self._response_model.validate_python(output, from_attributes=True)
            output = self._response_model.dump_python(output, mode="json", by_alias=True)
        exchange.answer(output)

    def _framed(self, item: Any) -> bytes:
        try:
            item = self._captured.api.format_encoded_response(item)
        except TypeError:
            if not isinstance(item, dict):  # a dict with an array in it is encoded below
                raise
        return documents.as_chunk(bytes(item) if isinstance(item, memoryview) else item)

    def _device(self) -> str | list[str]:
        instance, devices = self._instance, self._captured.devices
        wanted = f"cuda:{instance.device_id}" if instance.kind == "GPU" else "mps:0"
        default = [wanted if instance.kind == "GPU" else "cpu"]
        device = next((listed for listed in devices if listed[0] == wanted), default)
        return device[0] if len(device) == 1 else device

    def _signature(self) -> Signature:
        captured, arguments = self._captured, self._captured.arguments
        routes = [("POST", captured.path), *([("OPTIONS", captured.path)] if self._style else [])]
        if captured.position == 0:
            routes.append(("GET", arguments.get("info_path", "/info")))
        firsts = [devices[0] for devices in captured.devices]
        gpus = tuple(int(device[5:]) for device in firsts if device.startswith("cuda:"))
        return Signature(
            routes=tuple(routes),
            health_path=arguments.get("healthcheck_path", "/health"),
            siblings=tuple(other.path for other in self._all),
            workers=captured.workers,
            gpus=gpus if gpus or arguments["accelerator"] == "cuda" else None,
            max_batch=self._max_batch,
            batch_delay=float(captured.setting("batch_timeout")),
            reads_metadata=self._guard is not None,
        )

    def _information(self) -> dict[str, Any]:
        arguments = self._captured.arguments
        server = {
            "devices": getattr(self._captured.server, "devices", None),
            "workers_per_device": arguments["workers_per_device"],
            "timeout": arguments["timeout"],
            "stream": {other.path: other.api.stream for other in self._all},
            "max_payload_size": arguments.get("max_payload_size"),
            "track_requests": arguments.get("track_requests", False),
        }
        return {"model": arguments.get("model_metadata"), "server": server}


def _style_of(spec: Any) -> tuple[str, Any]:
    """Which of OpenAI's APIs a spec speaks, and the module that has its classes."""
    for kind in type(spec).__mro__:
        if kind.__name__ in _REQUEST_CLASSES and kind.__module__.startswith("litserve."):
            return kind.__name__, sys.modules[kind.__module__]
    return "", None


def _guard_of(captured: CapturedApi) -> Any:
    """LitServer's own choice between `authorize` and the API key, which a subclass may change."""
    choose = captured.server.setup_auth
    guard = choose(captured.api) if inspect.signature(choose).parameters else choose()
    is_open = (guard.__module__, getattr(guard, "__name__", "")) == ("litserve.server", "no_auth")
    return None if is_open else guard
