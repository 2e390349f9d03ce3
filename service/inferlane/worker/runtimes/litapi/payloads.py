"""Makes the payload that `decode_request` asks for, and publishes pydantic fields as tensors."""

import contextlib
import enum
import inspect
import io
import types
import typing
from collections.abc import Callable
from typing import Any

from fastapi import Request, UploadFile
from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from inferlane.core.datatypes import BYTES
from inferlane.core.errors import InferenceError
from inferlane.worker.runtimes.hosted.documents import Field
from inferlane.worker.runtimes.hosted.errors import StatusError
from inferlane.worker.runtimes.hosted.exchange import REQUEST, Exchange
from inferlane.worker.runtimes.hosted.hooks import HookRunner
from inferlane.worker.runtimes.litapi import asgi

_DATATYPES = {bool: "BOOL", int: "INT64", float: "FP64", str: BYTES, bytes: BYTES}
_FILE = Field(BYTES, (), is_binary=True)
_FORMS = ("application/x-www-form-urlencoded", "multipart/form-data")


def request_type(hook: Callable[..., Any]) -> Any:
    """The annotation of the hook's request parameter, or None."""
    parameters = inspect.signature(hook).parameters
    first = parameters.get("request") or next(iter(parameters.values()), None)
    return first and _resolved(first.annotation, hook)


def response_type(hook: Callable[..., Any]) -> Any:
    """The return annotation if it has a pydantic model, which limits what the caller sees."""
    kind = _resolved(inspect.signature(hook).return_annotation, hook)
    return kind if _has_model(kind) else None


def _resolved(kind: Any, hook: Callable[..., Any]) -> Any:
    if isinstance(kind, str):
        try:
            kind = eval(kind, getattr(inspect.unwrap(hook), "__globals__", {}))
        except NameError:  # a name that only a type checker imports
            return None
    return None if kind in (inspect.Parameter.empty, Request, Any) else kind


def _has_model(kind: Any) -> bool:
    return is_model(kind) or any(map(_has_model, typing.get_args(kind)))


def is_model(kind: Any) -> bool:
    return typing.get_origin(kind) is None and inspect.isclass(kind) and issubclass(kind, BaseModel)


def fields_of(model: Any) -> dict[str, Field]:
    return {
        info.alias or name: _field(info.annotation)._replace(optional=not info.is_required())
        for name, info in (model.model_fields if is_model(model) else {}).items()
    }


class Payloads:
    def __init__(self, annotation: Any, path: str, runner: HookRunner) -> None:
        self._runner = runner
        self._adapter: TypeAdapter[Any] | None = None
        self._reader = None
        self._is_upload = annotation is UploadFile
        self.fields = {REQUEST: _FILE} if self._is_upload else fields_of(annotation)
        if annotation is None:
            return
        with contextlib.suppress(PydanticUserError):
            self._adapter = TypeAdapter(annotation)
        if not (is_model(annotation) or (typing.get_origin(annotation) or annotation) is dict):
            # An upload, a form or a query, by FastAPI's rules.
            self._reader = asgi.RequestReader(path, annotation=annotation)

    async def read(self, exchange: Exchange) -> Any:
        if self._reader and exchange.is_http:
            return await self._runner.result(self._reader.read(exchange))
        if self._is_upload:
            return _upload(exchange)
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
        return await self._runner.result(asgi.form(exchange))

    def _validated(self, adapter: TypeAdapter[Any], exchange: Exchange) -> Any:
        try:
            return adapter.validate_python(exchange.document(), from_attributes=True)
        except InferenceError as error:
            problems: list[Any] = [{"type": "json_invalid", "loc": (), "msg": error.message}]
        except ValidationError as error:
            problems = error.errors(include_url=False)
        raise StatusError(422, [{**each, "loc": ("body", *each["loc"])} for each in problems])


def _upload(exchange: Exchange) -> UploadFile:
    content = exchange.value(next(iter(exchange.inputs))) if len(exchange.inputs) == 1 else None
    content = content.encode() if isinstance(content, str) else content
    if not isinstance(content, bytes):
        raise StatusError(
            400, f"expected one BYTES input, '{REQUEST}', that holds a file's content"
        )
    return UploadFile(io.BytesIO(content), size=len(content), filename=REQUEST)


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
    if _is_text_in_json(kind):
        return Field(BYTES, ())
    if origin in (typing.Union, types.UnionType) and set(choices) == {int, float}:
        return Field("FP64", ())
    return Field(BYTES, (), holds_json=True, is_loose=kind is Any)


def _is_text_in_json(kind: Any) -> bool:
    """Whether JSON holds the type as a string, as it does a date or a URL."""
    try:
        return bool(TypeAdapter(kind).json_schema().get("type") == "string")
    except PydanticUserError:
        return False
