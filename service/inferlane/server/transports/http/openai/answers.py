"""Writes a model's responses as a completion, or as the events of one."""

import time
import uuid
from collections.abc import Iterable
from typing import Any

from inferlane.core.request import Response
from inferlane.core.strings import PREFIX_SIZE
from inferlane.core.text_models import COMPLETION_TOKENS, FINISH_REASON, PROMPT_TOKENS
from inferlane.server.transports.http.openai.prompts import Generation
from inferlane.server.transports.http.status import dumps

_DONE = b"data: [DONE]\n\n"


def event(document: object) -> bytes:
    return b"data: %b\n\n" % dumps(document)


class Answer:
    """The answer to one call. It is given each response once, with the index of its choice."""

    def __init__(self, model: str, asked: Generation) -> None:
        self._asked = asked
        self._begun: set[int] = set()
        self._prompt_tokens = self._completion_tokens = 0
        chat_kind = "chat.completion.chunk" if asked.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if asked.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_kind if asked.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        if asked.stream and asked.include_usage:
            self._head["usage"] = None

    @property
    def has_every_prompt_begun(self) -> bool:
        return len({index // self._asked.n for index in self._begun}) == len(self._asked.prompts)

    def whole(self, responses: Iterable[tuple[int, Response]]) -> bytes:
        """Without `stream`, a request has only its final response."""
        choices = []
        for index, response in sorted(responses, key=lambda each: each[0]):
            text = _text(response)
            message = {"role": "assistant", "content": text, "refusal": None}
            fields = {"message": message} if self._asked.is_chat else {"text": text}
            choices.append(_choice(index, fields, self._finish(index, response)))
        return dumps({**self._head, "choices": choices, "usage": self._usage()})

    def events(self, responses: Iterable[tuple[int, Response]]) -> bytes:
        choices, is_chat = [], self._asked.is_chat
        for index, response in responses:
            if is_chat and index not in self._begun:
                choices.append(_choice(index, {"delta": {"role": "assistant", "content": ""}}))
            self._begun.add(index)
            if text := _text(response):
                fields = {"delta": {"content": text}} if is_chat else {"text": text}
                choices.append(_choice(index, fields))
            if response.final:
                reason = self._finish(index, response)
                choices.append(_choice(index, {"delta": {}} if is_chat else {"text": ""}, reason))
        return b"".join([event({**self._head, "choices": [choice]}) for choice in choices])

    def last_events(self) -> bytes:
        if self._asked.include_usage:
            return event({**self._head, "choices": [], "usage": self._usage()}) + _DONE
        return _DONE

    def _finish(self, index: int, response: Response) -> str:
        """Counts a choice's tokens, and gives the reason that it ended."""
        parameters = response.parameters or {}
        if index % self._asked.n == 0:  # a prompt counts once, however many choices it has
            self._prompt_tokens += int(parameters[PROMPT_TOKENS])
        self._completion_tokens += int(parameters[COMPLETION_TOKENS])
        return str(parameters[FINISH_REASON])

    def _usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }


def _text(response: Response) -> str:
    (output,) = response.outputs or ()
    return str(output.content()[PREFIX_SIZE:], "utf-8")


def _choice(index: int, fields: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
    return {"index": index, **fields, "logprobs": None, "finish_reason": finish_reason}
