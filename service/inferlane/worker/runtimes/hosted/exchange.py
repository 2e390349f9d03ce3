"""One request and its answer, as an HTTP body, one JSON tensor, or a tensor for each key."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from inferlane.core.arrays import HostArray
from inferlane.core.datatypes import BYTES
from inferlane.core.documents import parse
from inferlane.core.errors import InferenceError
from inferlane.core.redaction import public
from inferlane.core.request import PEER, Parameter
from inferlane.core.signature import BODY, ERROR_BODY, HEADERS, METHOD, PATH, STATUS
from inferlane.core.tensor_parameters import CONTENT_TYPE, LIST
from inferlane.worker.runtimes.base import LoneTask, NamedArrays, Services
from inferlane.worker.runtimes.failures import log_failure
from inferlane.worker.runtimes.hosted import documents
from inferlane.worker.runtimes.hosted.documents import JSON_TYPE, Field
from inferlane.worker.runtimes.hosted.errors import StatusError, intended_error
from inferlane.worker.runtimes.hosted.hooks import HookRunner

REQUEST, RESPONSE, OUTPUT = "request", "response", "output"
ARRAYS = "inferlane.arrays"  # a parameter of the config or of a request
DOCUMENT = Field(BYTES, ())
# What a model publishes if it declares no fields.
JSON_INPUT, JSON_OUTPUT = {REQUEST: DOCUMENT}, {RESPONSE: DOCUMENT}


class ExchangeContext(NamedTuple):
    """What the exchanges of one instance have in common."""

    runner: HookRunner
    services: Services
    inputs: Mapping[str, Field]
    outputs: Mapping[str, Field]
    error_key: str  # the JSON key under which its HTTP callers expect an error
    as_arrays: bool


class RawResponse(NamedTuple):
    """An answer that the model has encoded itself."""

    body: bytes
    status: int = 200
    headers: tuple[tuple[str, str], ...] = ()


class Exchange:
    def __init__(self, task: LoneTask, context: ExchangeContext) -> None:
        self.task = task
        self.headers = dict(task.header.metadata)
        self.method = self.headers.pop(METHOD, "")
        self.path = self.headers.pop(PATH, "")  # with its query
        self.peer = (self.headers.pop(PEER, ""), 0)
        self.is_http = bool(self.method)  # it came by the model's own route, and not by v2
        self.inputs = cast(dict[str, HostArray], dict(task.take_inputs()))
        sole = self.inputs.get(REQUEST) if len(self.inputs) == 1 else None
        self.is_whole = self.is_http or bool(
            sole
            and (sole.datatype, sole.values.size) == (BYTES, 1)
            and context.inputs.get(REQUEST, DOCUMENT) == DOCUMENT
        )
        self.reply_headers: dict[str, str] = {}
        self.reply_parameters: dict[str, Any] = {}
        self.error_extras: Callable[[StatusError], dict[str, Any]] = lambda refusal: {}
        # Encodes an error for a stream that has begun. With none, the connection is cut.
        self.stream_error: Callable[[StatusError], bytes] = lambda refusal: b""
        self._context = context
        self._begun = self._ended = False

    @property
    def body(self) -> bytes:
        """The HTTP body or the one JSON tensor. Only valid if `is_whole`."""
        if self.is_http:
            return self.inputs[BODY].values.tobytes()
        return bytes(self.inputs[REQUEST].values.item())

    @property
    def nbytes(self) -> int:
        return sum(
            sum(map(len, array.values.flat)) if array.datatype == BYTES else array.nbytes
            for array in self.inputs.values()
        )

    def is_over(self) -> bool:
        return self._ended or self.task.is_cancelled()

    def document(self) -> Any:
        """Raises InferenceError if its JSON is malformed."""
        if self.is_whole:
            return parse(self.body)
        return {name: self.value(name) for name in self.inputs}

    def value(self, name: str, *, as_list: bool = False) -> Any:
        parameters, field = self.task.header.parameters, self._context.inputs.get(name)
        array = self.inputs[name]
        own = dict(self.task.input_parameters.get(name, ()))
        is_list = own.get(LIST) is True
        if array.datatype == BYTES and own.get(CONTENT_TYPE) == JSON_TYPE:
            if array.shape in ((), (1,)) and not is_list:  # the whole value
                value = parse(array.values.item())
                wants_list = as_list or (field and field.dims and not field.is_loose)
                return [value] if wants_list and not isinstance(value, list | None) else value
            field = Field(BYTES, array.shape, holds_json=True)
        as_array = parameters.get(ARRAYS, self._context.as_arrays) is True
        return documents.to_value(array, field, as_list=as_list or is_list, as_array=as_array)

    def answer(self, value: Any) -> None:
        if isinstance(value, RawResponse) and value.status >= 400:
            text = value.body.decode(errors="replace")
            self._refuse(StatusError(value.status, text, dict(value.headers)), text)
            return
        parameters = self.reply_parameters or None
        if self.is_http:
            if not isinstance(value, RawResponse):
                value = RawResponse(documents.dumps(value), headers=(("content-type", JSON_TYPE),))
            outputs, parameters = _body(value.body), self._head(value.status, value.headers)
        else:
            outputs = self._tensors(value)
            if missing := set(self.task.header.outputs).difference(name for name, _ in outputs):
                has = list(documents.members(value) or [OUTPUT])[:100]
                raise StatusError(400, f"the answer has no '{min(missing)}', only {has}")
        self.task.respond(outputs, parameters, flush=self._context.runner.overlap)
        self._ended = True

    async def emit(self, item: Any, framed: Callable[[Any], bytes]) -> None:
        """Sends one item of a stream. `framed` encodes it for an HTTP caller."""
        parameters = self.reply_parameters or None
        if self.is_http:
            outputs, parameters = _body(framed(item)), None if self._begun else self._head(200, ())
        else:
            outputs = self._tensors(item)
        self._begun = True
        send = partial(self.task.respond, outputs, parameters, final=False)
        if self._context.runner.overlap and not self.task.has_room():
            await self._context.runner.in_thread(send)  # or a slow reader would stall the loop
        else:
            send()

    def end(self) -> None:
        self._ended = True
        self.task.respond(None)

    def fail(self, error: BaseException) -> None:
        if self._ended:
            return
        refusal = intended_error(error)
        if refusal is None:
            status = 501 if isinstance(error, NotImplementedError) else 500
            refusal = StatusError(status, public(error))
            if not self.task.is_cancelled():
                log_failure(self._context.services, "a request", error, [self.task])
        if self._begun:
            body = self.stream_error(refusal).decode()
        else:
            fields = {self._context.error_key: refusal.detail, **self.error_extras(refusal)}
            body = documents.dumps(fields).decode()
            refusal.headers["content-type"] = JSON_TYPE
        self._refuse(refusal, body)

    def _refuse(self, refusal: StatusError, body: str) -> None:
        self._ended, parameters = True, None
        if self.is_http:
            parameters = self._head(refusal.status, tuple(refusal.headers.items()))
            parameters[ERROR_BODY] = body
        self.task.respond(None, parameters, InferenceError(refusal.code, refusal.message))

    def _head(self, status: int, headers: tuple[tuple[str, str], ...]) -> dict[str, Parameter]:
        listed = [(str(key), str(value)) for key, value in (*headers, *self.reply_headers.items())]
        return {STATUS: int(status), HEADERS: json.dumps(listed)}

    def _tensors(self, value: Any) -> NamedArrays:
        declared = self._context.outputs
        keys = documents.members(value)
        if keys is None:
            keys = {OUTPUT: value.body if isinstance(value, RawResponse) else value}
        names = self.task.header.outputs or ([RESPONSE] if self.is_whole else list(keys))
        outputs: NamedArrays = []
        for name in names:
            if name == RESPONSE and (self.is_whole or name not in keys):
                data = value.body if isinstance(value, RawResponse) else value
                array = documents.one_element(
                    data if type(data) is bytes else documents.dumps(data)
                )
            elif name not in keys:
                continue
            elif regular := documents.to_array(keys[name], declared.get(name)):
                array = regular
                if array.shape == (1,) and documents.is_list_of_one(keys[name]):
                    array.parameters = ((LIST, True),)
            else:
                array = documents.one_element(documents.dumps(keys[name]))
                array.parameters = ((CONTENT_TYPE, JSON_TYPE),)
            outputs.append((name, array))
        return outputs


def _body(data: bytes) -> NamedArrays:
    return [(BODY, HostArray("UINT8", np.frombuffer(data, np.uint8)))]
