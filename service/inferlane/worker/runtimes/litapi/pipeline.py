"""Runs a batch through a `LitAPI`'s hooks. A lone request is a batch of one."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from inferlane.worker.runtimes.hosted.errors import StatusError
from inferlane.worker.runtimes.hosted.exchange import Exchange
from inferlane.worker.runtimes.hosted.hooks import HookRunner

_HOOKS = ("decode_request", "batch", "predict", "unbatch", "encode_response")


@dataclass(slots=True)
class Entry:
    """One request in a batch."""

    value: Any  # the payload, and then what it decodes to
    exchange: Exchange
    take: Callable[[Any], Awaitable[None]]  # gets the encoded answer, or each item of a stream
    finish: Callable[[], Awaitable[None]] | None = None  # ends a stream, in place of `exchange.end`
    context: dict[str, Any] = field(default_factory=dict)


class Hook:
    def __init__(self, method: Callable[..., Any], runner: HookRunner) -> None:
        self._method = method
        self._runner = runner
        self._takes_context = "context" in inspect.signature(method).parameters
        is_plain = not (
            inspect.iscoroutinefunction(method)
            or inspect.isasyncgenfunction(method)
            or inspect.isgeneratorfunction(method)
        )
        is_default = getattr(method, "__module__", "") == "litserve.api"
        self._needs_thread = runner.overlap and is_plain and not is_default

    async def __call__(self, value: Any, context: object) -> Any:
        options = {"context": context} if self._takes_context else {}
        if self._needs_thread:
            returned = await asyncio.to_thread(self._method, value, **options)
        else:
            returned = self._method(value, **options)
        return await self._runner.result(returned)


class Pipeline:
    def __init__(
        self, api: Any, runner: HookRunner, notify: Callable[[str], None], *, batches: bool
    ) -> None:
        self._decode, self._batch, self._predict, self._unbatch, self._encode = (
            Hook(getattr(api, name), runner) for name in _HOOKS
        )
        self._populate = getattr(api._spec, "populate_context", None)
        self._streams = bool(api.stream)
        self._batches = batches
        self._runner = runner
        self._notify = notify

    async def run(self, entries: list[Entry]) -> None:
        self._notify("on_before_decode_request")
        entries = [entry for entry in entries if await self._decoded(entry)]
        self._notify("on_after_decode_request")
        if not entries:
            return
        context = [entry.context for entry in entries] if self._batches else entries[0].context
        try:
            # Closing a generator does not close the one that it reads.
            async with contextlib.AsyncExitStack() as generators:

                async def through(hook: Hook, value: Any) -> Any:
                    result = await hook(value, context)
                    if self._streams:
                        generators.push_async_callback(self._runner.close, result)
                    return result

                value = entries[0].value
                if self._batches:
                    value = await self._batch([entry.value for entry in entries], context)
                self._notify("on_before_predict")
                value = await through(self._predict, value)
                if not self._streams:
                    self._notify("on_after_predict")
                if self._batches:
                    value = await through(self._unbatch, value)
                self._notify("on_before_encode_response")
                if self._streams:
                    await self._stream(entries, await through(self._encode, value))
                    self._notify("on_after_predict")
                else:
                    for entry, output in self._pair_up(entries, value, "unbatch"):
                        await self._give(entry, output, self._encode)
                self._notify("on_after_encode_response")
        except Exception as error:
            for entry in entries:
                entry.exchange.fail(error)

    async def _decoded(self, entry: Entry) -> bool:
        try:
            if self._populate:
                self._populate(entry.context, entry.value)
            entry.value = await self._decode(entry.value, entry.context)
        except Exception as error:
            entry.exchange.fail(error)
            return False
        return True

    async def _stream(self, entries: list[Entry], items: Any) -> None:
        async with contextlib.aclosing(self._runner.each(items)) as each:
            async for item in each:
                for entry, output in self._pair_up(entries, item, "encode_response"):
                    if not entry.exchange.is_over():
                        await self._give(entry, output)
                if all(entry.exchange.is_over() for entry in entries):
                    break
        for entry in entries:
            if entry.finish and not entry.exchange.is_over():
                await entry.finish()
            else:
                entry.exchange.end()

    async def _give(self, entry: Entry, output: Any, encode: Hook | None = None) -> None:
        try:
            await entry.take(await encode(output, entry.context) if encode else output)
        except Exception as error:  # it must not fail the batch's other requests
            entry.exchange.fail(error)

    def _pair_up(self, entries: list[Entry], outputs: Any, hook: str) -> list[tuple[Entry, Any]]:
        outputs = list(outputs) if self._batches else [outputs]
        if len(outputs) != len(entries):
            raise StatusError(
                500,
                f"Batch size mismatch: {hook} gave {len(outputs)} outputs for {len(entries)} "
                "requests; with max_batch_size above 1, it must give one for each",
            )
        return list(zip(entries, outputs, strict=True))
