"""Runs a list of texts through a model that gives a row of numbers for each."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from aiohttp import web
from numpy.typing import NDArray

from inferlane.core import strings
from inferlane.core.datatypes import BYTES
from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Request, RequestHeader, Servable, Tensor
from inferlane.core.text_models import PROMPT_TOKENS
from inferlane.server.transports.http.gateway import Gateway
from inferlane.server.transports.http.openai.calls import Calls
from inferlane.server.transports.http.openai.errors import is_queue_full

MAX_TEXTS = 2048

# A long list goes in small requests, a few at a time, so other callers wait behind only those.
_MAX_ROWS, _MAX_BYTES, _MAX_IN_FLIGHT = 32, 1 << 20, 4


class Rows(NamedTuple):
    values: NDArray[np.float32]  # in the order of the texts
    tokens: int


async def run(
    gateway: Gateway,
    http: web.BaseRequest,
    model: Servable,
    inputs: dict[str, Sequence[bytes]],
    header: RequestHeader,
) -> Rows:
    """`inputs` have one length, and `header` names one output. Raises InferenceError."""
    sizes = [sum(map(len, row)) for row in zip(*inputs.values(), strict=True)]
    parts = list(_split(sizes, min(_MAX_ROWS, model.spec.max_batch_size)))

    def request(rows: list[int]) -> Request:
        tensors = [
            Tensor(name, BYTES, (len(rows), 1), strings.pack([texts[row] for row in rows]))
            for name, texts in inputs.items()
        ]
        return Request(tensors, header)

    (width,) = model.spec.outputs[header.outputs[0]].dims
    values = np.empty((len(sizes), width), "<f4")
    tokens, most = 0, _MAX_IN_FLIGHT
    unsent, sent_alone = deque(range(len(parts))), set()

    def send_later(index: int, error: InferenceError) -> int:
        """This call's own requests may be what fills the queue. Returns how many of them fit."""
        if index in sent_alone or not is_queue_full(error):
            raise error
        unsent.appendleft(index)
        return max(calls.unfinished, 1)

    with Calls(gateway, http, model, {}) as calls:
        while unsent or calls.unfinished:
            while unsent and calls.unfinished < most:
                index = unsent.popleft()
                if not calls.unfinished:
                    sent_alone.add(index)
                try:
                    calls.submit(index, request(parts[index]))
                except InferenceError as error:
                    most = send_later(index, error)
            for index, response in await calls.take(with_refusals=True):
                if response.error:
                    most = send_later(index, response.error)
                    continue
                (output,) = response.outputs or ()
                values[parts[index]] = np.frombuffer(output.content(), "<f4").reshape(-1, width)
                tokens += int((response.parameters or {})[PROMPT_TOKENS])
    if not np.isfinite(values).all():  # JSON has no such numbers, and they have no order
        raise InferenceError(Code.INTERNAL, f"model '{model.spec.name}' gave NaN or infinity")
    return Rows(values, tokens)


def _split(sizes: Sequence[int], max_rows: int) -> Iterator[list[int]]:
    """The rows of each request. Texts of like length go together, so that little is padded."""
    part: list[int] = []
    for row in sorted(range(len(sizes)), key=sizes.__getitem__):
        if part and (len(part) >= max_rows or (len(part) + 1) * sizes[row] > _MAX_BYTES):
            yield part
            part = []
        part.append(row)
    yield part
