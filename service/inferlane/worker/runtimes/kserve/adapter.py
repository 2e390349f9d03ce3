"""Implements `Adapter` for one `kserve.Model` or `KFModel`."""

import contextlib
import functools
import importlib
import inspect
import logging
import re
import sys
from collections.abc import Callable
from typing import Any

from inferlane.core.errors import InferenceError
from inferlane.core.signature import Signature
from inferlane.worker.runtimes.base import Config, Instance, Services
from inferlane.worker.runtimes.failures import model_traceback
from inferlane.worker.runtimes.hosted import script
from inferlane.worker.runtimes.hosted.documents import Field, as_chunk
from inferlane.worker.runtimes.hosted.errors import StatusError
from inferlane.worker.runtimes.hosted.exchange import JSON_INPUT, JSON_OUTPUT, Exchange, RawResponse
from inferlane.worker.runtimes.hosted.hooks import HookRunner
from inferlane.worker.runtimes.kserve import v1, v2
from inferlane.worker.runtimes.kserve.capture import capture

_LIBRARIES = ("kserve.", "kfserving.", "inferlane.")
_JSON_TYPES = re.compile(r"$|.*json")
# curl calls whatever it sends a form, unless it is told otherwise.
_PERHAPS_JSON_TYPES = ("application/x-www-form-urlencoded", "application/octet-stream")


class KServeAdapter:
    error_key = "error"
    streams = False

    def __init__(self, instance: Instance, services: Services, config: Config) -> None:
        script.prepare_process(instance, config)
        models, workers = capture(instance, config)
        model = self._model = script.chosen(models, config)
        self._log = services.log
        if not (hasattr(model, "predict") or self._own("__call__")):
            script.refuse(f"{type(model).__name__}, having no predict,", "nothing would answer")
        # As on KServe, requests overlap while a hook awaits, and plain hooks never overlap.
        main = self._own("__call__") or model.predict
        is_async = inspect.iscoroutinefunction(main) or inspect.isasyncgenfunction(main)
        self.runner = HookRunner(instance.name, overlap=is_async)
        self.signature = Signature(
            alias=str(model.name),
            siblings=tuple(str(other.name) for other in models),
            workers=workers,
            reads_metadata=True,
        )
        self.inputs = self._declared("get_input_types") or JSON_INPUT
        self.outputs = self._declared("get_output_types") or JSON_OUTPUT
        self._v2_payload = v2.payload_type(model, filter(_is_own, type(model).__mro__), config)

    @property
    def health(self) -> Callable[[], object]:
        return self._own("healthy") or (lambda: self._model.ready)

    def set_up(self) -> None:
        model = self._model
        has_engine = getattr(model, "engine", False)
        if not (getattr(model, "ready", False) or has_engine):
            self.runner.finished(model.load())
            model.ready = True
        if start := self._own("start"):
            self.runner.finished(start())
        if has_engine:
            self.runner.loop.start(model.start_engine(), self._on_engine_error)

    async def serve(self, exchanges: list[Exchange]) -> None:
        for exchange in exchanges:
            try:
                if _is_event(exchange):
                    await self._serve_event(exchange)
                    continue
                await self._answer(exchange, await self._infer(exchange, self._payload(exchange)))
            except Exception as error:
                exchange.fail(error)

    def stop(self) -> None:
        for name in ("stop_engine", "stop"):
            if hook := self._own(name):
                self.runner.finished(hook())

    async def _infer(self, exchange: Exchange, value: Any) -> Any:
        model, explains = self._model, v1.is_explanation(exchange)
        if not getattr(model, "ready", True):
            raise StatusError(503, f"Model with name {model.name} is not ready.")
        if whole := self._own("__call__"):
            verb = {"verb": sys.modules["kserve.model"].InferenceVerb.EXPLAIN} if explains else {}
            result = await self._call(functools.partial(whole, **verb), value, exchange, 2)
            if isinstance(result, tuple):
                result, headers = result
                exchange.reply_headers.update(headers or {})
            return result
        if hook := self._own("preprocess"):
            value = await self._call(hook, value, exchange, 2)
        v1.validate(value)
        if hook := self._own("validate"):
            value = await self._call(hook, value, exchange, 1)
        if not (hook := getattr(model, "explain" if explains else "predict", None)):
            raise StatusError(501, f"{type(model).__name__} has no explain")
        value = await self._call(hook, value, exchange, 2 if explains else 3)
        if hook := self._own("postprocess"):
            value = await self._call(hook, value, exchange, 3)
        return value

    async def _call(self, hook: Any, value: Any, exchange: Exchange, most: int) -> Any:
        """Passes as many arguments as the hook takes: one to three, by KServe version."""
        if not getattr(self._model, "required_response_headers", False):
            most = min(most, 2)
        arguments = (value, exchange.headers, exchange.reply_headers)
        return await self.runner.result(hook(*arguments[: min(most, _arity(hook))]))

    def _payload(self, exchange: Exchange) -> Any:
        content_type = exchange.headers.get("content-type", "")
        if exchange.is_http and not _JSON_TYPES.match(content_type):
            if content_type.startswith(_PERHAPS_JSON_TYPES) or "kserve" not in sys.modules:
                with contextlib.suppress(InferenceError):
                    return exchange.document()
            return exchange.body  # an image, say, which KServe hands over as it came
        if exchange.is_whole:
            return exchange.document()
        return self._v2_payload(exchange, self._model.name)

    async def _answer(self, exchange: Exchange, result: Any) -> None:
        if hasattr(result, "__anext__"):
            await self._stream(exchange, result)
            return
        if not exchange.is_http:
            result = v2.outputs(result, exchange)
        elif v2.is_response(result):
            result = result.to_rest()
            result = result[0] if isinstance(result, tuple) else result
        is_encoded = isinstance(result, bytes | str)
        exchange.answer(RawResponse(as_chunk(result)) if is_encoded else result)

    async def _stream(self, exchange: Exchange, items: Any) -> None:
        """The model is not known to be decoupled at load, so v2 callers get one response."""
        parts = []
        try:
            async with contextlib.aclosing(self.runner.each(items)) as each:
                async for item in each:
                    if exchange.is_over():
                        break
                    if exchange.is_http:
                        await exchange.emit(item, as_chunk)
                    else:
                        parts.append(as_chunk(item))
        finally:
            await self.runner.close(items)
        if exchange.is_http:
            exchange.end()
        else:
            exchange.answer(RawResponse(b"".join(parts)))

    async def _serve_event(self, exchange: Exchange) -> None:
        """A CloudEvent is unwrapped, and its answer wrapped, by KServe's own code."""
        plane = importlib.import_module("kserve.protocol.dataplane").DataPlane(None)
        payload, attributes = plane.decode(exchange.body, exchange.headers)
        result = await self._infer(exchange, payload)
        result, headers = plane.encode(self._model.name, result, exchange.headers, attributes)
        exchange.reply_headers.update(headers)
        await self._answer(exchange, result)

    def _own(self, name: str) -> Any:
        """The hook, unless the model only inherits it from the library."""
        owner = next((kind for kind in type(self._model).__mro__ if name in vars(kind)), None)
        return getattr(self._model, name) if owner and _is_own(owner) else None

    def _declared(self, name: str) -> dict[str, Field]:
        hook = self._own(name)
        return {
            tensor["name"]: Field(tensor["datatype"], tuple(tensor["shape"]))
            for tensor in (self.runner.finished(hook()) if hook else ())
        }

    def _on_engine_error(self, error: BaseException) -> None:
        self._model.ready = False
        self._log(logging.ERROR, f"start_engine failed:\n{model_traceback(error)}")


def _is_own(kind: type) -> bool:
    return not kind.__module__.startswith((*_LIBRARIES, "builtins", "abc"))


def _is_event(exchange: Exchange) -> bool:
    headers = exchange.headers
    is_marked = "ce-specversion" in headers or "cloudevents" in headers.get("content-type", "")
    return exchange.is_http and is_marked and "kserve" in sys.modules


@functools.lru_cache(maxsize=64)
def _arity(hook: Callable[..., Any]) -> int:
    kinds = [parameter.kind for parameter in inspect.signature(hook).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return 3
    return sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
