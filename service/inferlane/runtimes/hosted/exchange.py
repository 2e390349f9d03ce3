"""One request to a hosted model, answered in the style in which it came."""

import json
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from inferlane.core import hosting
from inferlane.core.arrays import HostArray
from inferlane.core.datatypes import BYTES
from inferlane.core.documents import parse
from inferlane.core.errors import InferenceError
from inferlane.core.request import Parameter
from inferlane.runtimes.base import LoneTask, NamedArrays
from inferlane.runtimes.failures import model_traceback
from inferlane.runtimes.hosted import documents
from inferlane.runtimes.hosted.calls import Calls
from inferlane.runtimes.hosted.documents import JSON_TYPE, Field
from inferlane.runtimes.hosted.refusals import Refusal, failure, intended_refusal

REQUEST, RESPONSE, OUTPUT = "request", "response", "output"
DOCUMENT = Field(BYTES, ())


class Terms(NamedTuple):
    """What the exchanges of one instance have in common."""

    calls: Calls
    log: Callable[[int, str, list[int]], None]
    inputs: Mapping[str, Field]
    outputs: Mapping[str, Field]
    error_key: str  # of the JSON in which its HTTP callers expect an error
    as_arrays: bool


class Ready(NamedTuple):
    """An answer that the model has encoded itself."""

    body: bytes
    status: int = 200
    headers: tuple[tuple[str, str], ...] = ()


class Exchange:
    def __init__(self, task: LoneTask, terms: Terms) -> None:
        self.task = task
        self.headers = dict(task.header.headers)
        self.method = self.headers.pop(hosting.METHOD, "")
        self.path = self.headers.pop(hosting.PATH, "")  # with its query
        self.peer = (self.headers.pop(hosting.PEER, ""), 0)
        self.is_http = bool(self.method)  # it came by the model's own route, and not by v2
        self.inputs = cast(dict[str, HostArray], dict(task.take_inputs()))
        sole = self.inputs.get(REQUEST) if len(self.inputs) == 1 else None
        self.is_whole = self.is_http or bool(
            sole
            and (sole.datatype, sole.values.size) == (BYTES, 1)
            and terms.inputs.get(REQUEST, DOCUMENT) == DOCUMENT
        )
        self.reply_headers: dict[str, str] = {}
        self.reply_parameters: dict[str, Parameter] = {}
        self.error_extras: Callable[[Refusal], dict[str, Any]] = lambda refusal: {}
        self._terms = terms
        self._begun = self._ended = False

    @property
    def body(self) -> bytes:
        """Of a request that is whole."""
        if self.is_http:
            return self.inputs[hosting.BODY].values.tobytes()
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
        parameters, field = self.task.header.parameters, self._terms.inputs.get(name)
        array = self.inputs[name]
        hints = dict(hosting.hints_of(parameters, name))
        is_list = hints.get("list") is True
        if array.datatype == BYTES and hints.get("content_type") == JSON_TYPE:
            if array.shape in ((), (1,)) and not is_list:  # the whole value
                value = parse(array.values.item())
                wants_list = as_list or (field and field.dims and not field.is_loose)
                return [value] if wants_list and not isinstance(value, list | None) else value
            field = Field(BYTES, array.shape, holds_json=True)
        as_array = parameters.get(hosting.ARRAYS, self._terms.as_arrays) is True
        return documents.to_value(array, field, as_list=as_list or is_list, as_array=as_array)

    def answer(self, value: Any) -> None:
        if isinstance(value, Ready) and value.status >= 400:
            text = value.body.decode(errors="replace")
            self._refuse(Refusal(value.status, text, dict(value.headers)), text)
            return
        parameters: dict[str, Parameter] | None
        if self.is_http:
            if not isinstance(value, Ready):
                value = Ready(documents.dumps(value), headers=(("content-type", JSON_TYPE),))
            outputs, parameters = _body(value.body), self._head(value.status, value.headers)
        else:
            outputs, parameters = self._tensors(value)
            if missing := set(self.task.header.outputs).difference(name for name, _ in outputs):
                has = list(documents.members(value) or [OUTPUT])[:100]
                raise Refusal(400, f"the answer has no '{min(missing)}', only {has}")
        self.task.respond(outputs, parameters, flush=self._terms.calls.overlap)
        self._ended = True

    async def emit(self, item: Any, framed: Callable[[Any], bytes]) -> None:
        """One item of a stream. `framed` writes it for HTTP."""
        if self.is_http:
            outputs, parameters = _body(framed(item)), None if self._begun else self._head(200, ())
        else:
            outputs, parameters = self._tensors(item)
        self._begun = True
        if self._terms.calls.overlap and not self.task.has_room():  # the others must not wait
            await self._terms.calls.aside(self.task.respond, outputs, parameters, final=False)
        else:
            self.task.respond(outputs, parameters, final=False)

    def end(self) -> None:
        self._ended = True
        self.task.respond(None)

    def fail(self, error: BaseException, framed: Callable[[Refusal], bytes] | None = None) -> None:
        """`framed` gives the end of a stream that has a way of its own to carry an error."""
        if self._ended:
            return
        refusal = intended_refusal(error)
        if refusal is None:
            refusal = failure(error)
            if not self.task.is_cancelled():
                text = f"a request failed:\n{model_traceback(error)}"
                self._terms.log(logging.ERROR, text, self.task.call_ids)
        if self._begun:
            body = framed(refusal).decode() if framed else ""
        else:
            fields = {self._terms.error_key: refusal.detail, **self.error_extras(refusal)}
            body = documents.dumps(fields).decode()
            refusal.headers["content-type"] = JSON_TYPE
        self._refuse(refusal, body)

    def _refuse(self, refusal: Refusal, body: str) -> None:
        self._ended, detail = True, refusal.detail
        message = detail if isinstance(detail, str) else documents.dumps(detail).decode()
        parameters = None
        if self.is_http:
            parameters = self._head(refusal.status, tuple(refusal.headers.items()))
            parameters[hosting.ERROR_BODY] = body
        error = InferenceError(hosting.code_of(refusal.status), str(message))
        self.task.respond(None, parameters, error)

    def _head(self, status: int, headers: tuple[tuple[str, str], ...]) -> dict[str, Parameter]:
        listed = [(str(key), str(value)) for key, value in (*headers, *self.reply_headers.items())]
        return {hosting.STATUS: int(status), hosting.HEADERS: json.dumps(listed)}

    def _tensors(self, value: Any) -> tuple[NamedArrays, dict[str, Parameter] | None]:
        declared = self._terms.outputs
        keys = documents.members(value)
        if keys is None:
            keys = {OUTPUT: value.body if isinstance(value, Ready) else value}
        names = self.task.header.outputs or ([RESPONSE] if self.is_whole else list(keys))
        outputs: NamedArrays = []
        parameters = dict(self.reply_parameters)
        for name in names:
            if name == RESPONSE and (self.is_whole or name not in keys):
                data = value.body if isinstance(value, Ready) else value
                array = documents.one_element(
                    data if type(data) is bytes else documents.dumps(data)
                )
            elif name not in keys:
                continue
            elif regular := documents.to_array(keys[name], declared.get(name)):
                array = regular
                if array.shape == (1,) and documents.is_list_of_one(keys[name]):
                    parameters[hosting.tensor_parameter("list", name)] = True
            else:
                array = documents.one_element(documents.dumps(keys[name]))
                parameters[hosting.tensor_parameter("content_type", name)] = JSON_TYPE
            outputs.append((name, array))
        return outputs, parameters or None


def _body(data: bytes) -> NamedArrays:
    return [(hosting.BODY, HostArray("UINT8", np.frombuffer(data, np.uint8)))]
