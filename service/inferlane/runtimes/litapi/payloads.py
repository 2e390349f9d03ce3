"""Makes the payload that `decode_request` asks for, and publishes pydantic fields as tensors."""

import enum
import inspect
import types
import typing
from collections.abc import Callable
from typing import Any

from fastapi import Request
from pydantic import BaseModel, TypeAdapter, ValidationError

from inferlane.core.datatypes import BYTES
from inferlane.core.errors import InferenceError
from inferlane.runtimes.hosted.calls import Calls
from inferlane.runtimes.hosted.documents import Field
from inferlane.runtimes.hosted.exchange import Exchange
from inferlane.runtimes.hosted.refusals import Refusal
from inferlane.runtimes.litapi import asgi

_DATATYPES = {bool: "BOOL", int: "INT64", float: "FP64", str: BYTES, bytes: BYTES}
_FORMS = ("application/x-www-form-urlencoded", "multipart/form-data")


def annotations(hook: Callable[..., Any]) -> tuple[Any, Any]:
    """Of its first parameter and of its result, or None where there is none."""
    try:
        signature = inspect.signature(hook, eval_str=True)
    except Exception:  # a name that only a type checker imports
        signature = inspect.signature(hook)
    first = signature.parameters.get("request") or next(iter(signature.parameters.values()))
    given, result = (
        None if kind in (signature.empty, Request, Any) or isinstance(kind, str) else kind
        for kind in (first.annotation, signature.return_annotation)
    )
    return given, result


def is_model(kind: Any) -> bool:
    return typing.get_origin(kind) is None and inspect.isclass(kind) and issubclass(kind, BaseModel)


def fields_of(model: Any) -> dict[str, Field]:
    return {
        info.alias or name: _field(info.annotation)._replace(optional=not info.is_required())
        for name, info in (model.model_fields if is_model(model) else {}).items()
    }


class Payloads:
    def __init__(self, annotation: Any, path: str, calls: Calls) -> None:
        self._calls = calls
        self._adapter: TypeAdapter[Any] | None = None
        self._gate = None
        if is_model(annotation) or (typing.get_origin(annotation) or annotation) in (dict, list):
            self._adapter = TypeAdapter(annotation)
        elif annotation is not None:  # an upload, a form or a query, by FastAPI's rules
            self._gate = asgi.Gate(path, annotation=annotation)

    async def read(self, exchange: Exchange) -> Any:
        if self._gate and exchange.is_http:
            return await self._calls.result(self._gate.admit(exchange))
        if self._adapter:
            return self._validated(self._adapter, exchange)
        # curl calls whatever it sends a form, unless it is told otherwise.
        is_form = exchange.is_http and exchange.headers.get("content-type", "").startswith(_FORMS)
        try:
            if not is_form or exchange.body.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"["):
                return exchange.document()
        except InferenceError:
            if not is_form:
                raise
        return await self._calls.result(asgi.form(exchange))

    def _validated(self, adapter: TypeAdapter[Any], exchange: Exchange) -> Any:
        try:
            return adapter.validate_python(exchange.document(), from_attributes=True)
        except InferenceError as error:
            problems: list[Any] = [{"type": "json_invalid", "loc": (), "msg": error.message}]
        except ValidationError as error:
            problems = error.errors(include_url=False)
        raise Refusal(422, [{**each, "loc": ("body", *each["loc"])} for each in problems])


def _field(kind: Any) -> Field:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    choices = [choice for choice in arguments if choice is not type(None)]
    if origin is typing.Annotated:
        return _field(arguments[0])
    if origin in (typing.Union, types.UnionType) and len(choices) == 1:
        return _field(choices[0])
    if origin in (typing.Union, types.UnionType) and str in choices:
        return Field(BYTES, (), is_loose=True)
    if origin is list and arguments:
        inner = _field(arguments[0])
        return inner._replace(dims=(-1, *inner.dims))
    if origin is typing.Literal:
        kind = type(arguments[0])
    elif origin is None and inspect.isclass(kind) and issubclass(kind, enum.Enum):
        kind = type(next(iter(kind)).value)
    if kind in _DATATYPES:
        return Field(_DATATYPES[kind], (), is_binary=kind is bytes)
    return Field(BYTES, (), holds_json=True, is_loose=kind is Any)
