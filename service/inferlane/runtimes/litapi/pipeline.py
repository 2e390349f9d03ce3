"""The way of a batch through a `LitAPI`'s hooks. A lone request is a batch of one."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from inferlane.runtimes.hosted.calls import Calls
from inferlane.runtimes.hosted.refusals import Refusal

_HOOKS = ("decode_request", "batch", "predict", "unbatch", "encode_response")


class Sink(Protocol):
    """Where one request's encoded output goes."""

    def is_over(self) -> bool: ...

    async def take(self, output: Any) -> None:
        """The answer, or one item of a stream."""

    async def end(self) -> None:
        """Of a stream."""

    def fail(self, error: BaseException) -> None: ...


@dataclass(slots=True)
class Turn:
    value: Any  # the payload, and then what it decodes to
    sink: Sink
    context: dict[str, Any] = field(default_factory=dict)


class Hook:
    def __init__(self, method: Callable[..., Any], calls: Calls) -> None:
        self._method = method
        self._calls = calls
        self._takes_context = "context" in inspect.signature(method).parameters
        is_plain = not (
            inspect.iscoroutinefunction(method)
            or inspect.isasyncgenfunction(method)
            or inspect.isgeneratorfunction(method)
        )
        is_default = getattr(method, "__module__", "") == "litserve.api"
        self._needs_thread = calls.overlap and is_plain and not is_default

    async def __call__(self, value: Any, context: object) -> Any:
        options = {"context": context} if self._takes_context else {}
        if self._needs_thread:
            return await self._calls.result(await asyncio.to_thread(self._method, value, **options))
        return await self._calls.result(self._method(value, **options))


class Pipeline:
    def __init__(
        self, api: Any, calls: Calls, notify: Callable[[str], None], *, batches: bool
    ) -> None:
        self._decode, self._batch, self._predict, self._unbatch, self._encode = (
            Hook(getattr(api, name), calls) for name in _HOOKS
        )
        self._populate = getattr(api._spec, "populate_context", None)
        self._streams = bool(api.stream)
        self._batches = batches
        self._calls = calls
        self._notify = notify

    async def run(self, turns: list[Turn]) -> None:
        self._notify("on_before_decode_request")
        turns = [turn for turn in turns if await self._decoded(turn)]
        self._notify("on_after_decode_request")
        if not turns:
            return
        context = [turn.context for turn in turns] if self._batches else turns[0].context
        try:
            # Closing a generator does not close the one that it reads.
            async with contextlib.AsyncExitStack() as generators:

                async def through(hook: Hook, value: Any) -> Any:
                    result = await hook(value, context)
                    if self._streams:
                        generators.push_async_callback(self._calls.close, result)
                    return result

                value = turns[0].value
                if self._batches:
                    value = await self._batch([turn.value for turn in turns], context)
                self._notify("on_before_predict")
                value = await through(self._predict, value)
                if not self._streams:
                    self._notify("on_after_predict")
                if self._batches:
                    value = await through(self._unbatch, value)
                self._notify("on_before_encode_response")
                if self._streams:
                    await self._stream(turns, await through(self._encode, value))
                    self._notify("on_after_predict")
                else:
                    for turn, output in self._shares(turns, value, "unbatch"):
                        await self._give(turn, output, self._encode)
                self._notify("on_after_encode_response")
        except Exception as error:
            for turn in turns:
                turn.sink.fail(error)

    async def _decoded(self, turn: Turn) -> bool:
        try:
            if self._populate:
                self._populate(turn.context, turn.value)
            turn.value = await self._decode(turn.value, turn.context)
        except Exception as error:
            turn.sink.fail(error)
            return False
        return True

    async def _stream(self, turns: list[Turn], items: Any) -> None:
        async with contextlib.aclosing(self._calls.each(items)) as each:
            async for item in each:
                for turn, output in self._shares(turns, item, "encode_response"):
                    if not turn.sink.is_over():
                        await self._give(turn, output)
                if all(turn.sink.is_over() for turn in turns):
                    break
        for turn in turns:
            await turn.sink.end()

    async def _give(self, turn: Turn, output: Any, encode: Hook | None = None) -> None:
        try:
            await turn.sink.take(await encode(output, turn.context) if encode else output)
        except Exception as error:  # which is no fault of the batch's other requests
            turn.sink.fail(error)

    def _shares(self, turns: list[Turn], outputs: Any, hook: str) -> list[tuple[Turn, Any]]:
        outputs = list(outputs) if self._batches else [outputs]
        if len(outputs) != len(turns):
            raise Refusal(
                500,
                f"Batch size mismatch: {hook} gave {len(outputs)} outputs for {len(turns)} "
                "requests; with max_batch_size above 1, it must give one for each",
            )
        return list(zip(turns, outputs, strict=True))
