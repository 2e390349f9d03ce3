"""Answers in the forms of OpenAI's API, with the message classes of the user's LitServe."""

import base64
import inspect
import time
import uuid
from collections import Counter
from typing import Any

import numpy as np

from inferlane.core.documents import parse
from inferlane.core.errors import LoadError
from inferlane.worker.runtimes.hosted import documents
from inferlane.worker.runtimes.hosted.errors import StatusError
from inferlane.worker.runtimes.hosted.exchange import Exchange
from inferlane.worker.runtimes.litapi.pipeline import Entry

_MAX_CHOICES = 128
_USAGE = ("prompt_tokens", "total_tokens", "completion_tokens")


def check_chat_hooks(api: Any) -> None:
    """Older versions of LitServe check this only when their server runs."""
    for hook in (api.predict, api.encode_response):
        yields = inspect.isgeneratorfunction(hook) or inspect.isasyncgenfunction(hook)
        if not yields and hook.__module__ != "litserve.api":
            raise LoadError(
                f"with OpenAISpec, {hook.__name__} must be a generator; in place of `return text`, "
                "write `yield text`"
            )


def chat_entries(exchange: Exchange, request: Any, classes: Any) -> list[Entry]:
    count = 1 if request.n is None else request.n
    if not 1 <= count <= _MAX_CHOICES:
        raise StatusError(400, f"n must be from 1 to {_MAX_CHOICES}, got {count}")
    completion = _Completion(exchange, request, classes)
    completion.choices = [_Choice(completion, index) for index in range(count)]
    exchange.stream_error = lambda error: _event(error_fields(error))
    return [
        Entry(request.model_copy(update={"n": 1}), exchange, choice.take, choice.end)
        for choice in completion.choices
    ]


class _Completion:
    def __init__(self, exchange: Exchange, request: Any, classes: Any) -> None:
        self.exchange = exchange
        self.streams = bool(request.stream)
        self.classes = classes
        self.choices: list[_Choice] = []
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex[:12]}",
            "created": int(time.time()),
            "model": request.model or "",
        }
        if self.streams:
            exchange.reply_headers["content-type"] = "text/event-stream; charset=utf-8"

    async def send(self, choices: list[dict[str, Any]], usage: object = None) -> None:
        chunk = self.classes.ChatCompletionChunk(**self._head, choices=choices, usage=usage)
        await self.exchange.emit(chunk, _event)

    async def finish(self) -> None:
        usage = {key: sum(choice.usage[key] for choice in self.choices) for key in _USAGE}
        ends = [{"index": choice.index, "finish_reason": "stop"} for choice in self.choices]
        if not self.streams:
            choices = [{**ends[c.index], "message": c.message()} for c in self.choices]
            whole = self.classes.ChatCompletionResponse(**self._head, choices=choices, usage=usage)
            self.exchange.answer(whole)
            return
        await self.send([{**end, "delta": {}} for end in ends], usage)
        if self.exchange.is_http:
            await self.exchange.emit(b"data: [DONE]\n\n", bytes)
        self.exchange.end()


class _Choice:
    """Gathers or streams one of a completion's `n` answers."""

    def __init__(self, completion: _Completion, index: int) -> None:
        self.index = index
        self.usage: Counter[str] = Counter()
        self._completion = completion
        self._texts: list[str] = []
        self._tool_calls = None
        self._ended = False

    async def take(self, output: Any) -> None:
        completion = self._completion
        fields = documents.members(parse(output) if type(output) is bytes else output)
        if fields is None:
            fields = parse(str(output).encode())
        usage = {key: fields.get(key) or 0 for key in _USAGE}
        if completion.streams:  # each streamed item has the totals so far
            self.usage = Counter(usage)
            await completion.send([{"index": self.index, "delta": fields}])
        else:
            self.usage.update(usage)
            self._texts.append(fields.get("content") or "")
            self._tool_calls = fields.get("tool_calls") or self._tool_calls

    async def end(self) -> None:
        self._ended, completion = True, self._completion
        if all(choice._ended for choice in completion.choices):
            await completion.finish()

    def message(self) -> dict[str, Any]:
        content = "".join(self._texts)
        return {"role": "assistant", "content": content, "tool_calls": self._tool_calls}


def _event(document: Any) -> bytes:
    return b"data: " + documents.dumps(document) + b"\n\n"


def error_fields(refusal: StatusError) -> dict[str, Any]:
    """The error in the form that OpenAI's clients read."""
    kind = "internal" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": refusal.message, "type": kind, "param": None, "code": None}}


def embedding_count(request: Any, *, batches: bool) -> int:
    given = request.input
    if not given and isinstance(given, list):
        raise StatusError(400, "input is an empty list")
    count = len(given) if isinstance(given, list) and not isinstance(given[0], int) else 1
    if count > 1 and batches:
        raise StatusError(
            400, f"the model batches requests itself, so each takes one input; got {count}"
        )
    return count


def embeddings(request: Any, count: int, output: Any) -> dict[str, Any]:
    if not isinstance(output, dict) or "embeddings" not in output:
        raise TypeError("encode_response must return a dict with the key 'embeddings'")
    array = documents.to_array(output["embeddings"], None)
    if array is None or np.atleast_2d(array.values).shape[:-1] != (count,):
        raise ValueError(f"expected {count} embeddings of one length, one for each input")
    data = [
        {
            "index": index,
            "embedding": base64.b64encode(row.astype("<f4").tobytes()).decode()
            if getattr(request, "encoding_format", "") == "base64"
            else row.astype(float).tolist(),
            "object": "embedding",
        }
        for index, row in enumerate(np.atleast_2d(array.values))
    ]
    usage = {key: output.get(key, 0) for key in _USAGE[:2]}
    return {"data": data, "model": request.model, "object": "list", "usage": usage}
