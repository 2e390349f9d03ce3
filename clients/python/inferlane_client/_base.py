"""What the blocking and the asyncio clients share, which is everything that does no I/O."""

import copy
import dataclasses
import itertools
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any, Self

from inferlane_client import _endpoint, _inputs
from inferlane_client._endpoint import Tls
from inferlane_client._errors import InvalidRequest, NotFound, RemoteError
from inferlane_client._messages import (
    ModelMetadata,
    Options,
    Parameter,
    Reply,
    Request,
    is_hosted,
)
from inferlane_client._outputs import InputStyle, Outputs, ReplyReader


class ModelBase:
    def __init__(
        self,
        url: str,
        timeout: float | None,
        token: str | None,
        headers: Mapping[str, str] | None,
        tls: Tls | None,
    ) -> None:
        self._endpoint = _endpoint.parse(url, tls)
        self._options = connection_options(timeout, token, headers)

    def options(
        self,
        *,
        timeout: float | None = None,
        parameters: Mapping[str, Parameter] | None = None,
        outputs: Iterable[str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Self:
        """This model on the same connection, with these settings added for its calls."""
        old, view = self._options, copy.copy(self)
        outputs = [outputs] if isinstance(outputs, str) else outputs
        view._options = Options(
            _checked_timeout(timeout) or old.timeout,
            {**old.headers, **_checked_headers(headers or {})},
            {**old.parameters, **_checked_parameters(parameters or {})},
            old.outputs if outputs is None else tuple(outputs),
        )
        return view

    def _prepare(
        self, model: ModelMetadata, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[Request, ReplyReader]:
        names = [tensor.name for tensor in model.outputs]
        for name in self._options.outputs:
            if name not in names and not is_hosted(model):
                raise InvalidRequest(f"model {model.name!r} has no output {name!r}; it has {names}")
        values = _inputs.bind(model, args, kwargs)
        tensors = _inputs.encode(model, values)
        options = self._options
        if is_hosted(model):
            parameters = {**_inputs.hints(values), **options.parameters}
            options = dataclasses.replace(options, parameters=parameters)
        request = Request(model, self._endpoint.version, tensors, options)
        return request, ReplyReader(request, InputStyle.of(values.values()))


def connection_options(
    timeout: float | None, token: str | None, headers: Mapping[str, str] | None
) -> Options:
    bearer = {} if token is None else {"authorization": f"Bearer {token.strip()}"}
    return Options(
        _checked_timeout(timeout), _checked_headers(headers or {}) | _checked_headers(bearer)
    )


def only_model(ready: Iterable[str]) -> str:
    names = sorted(set(ready))
    if not names:
        raise NotFound("the URL names no model, and the server has none that is ready")
    if len(names) > 1:
        raise InvalidRequest(f"the server has several models, so end the URL with one of {names}")
    return names[0]


def has_outputs(reply: Reply) -> bool:
    """False for the empty response that may end a stream. Raises the reply's error."""
    if reply.error:
        raise reply.error
    return bool(reply.outputs)


class OpenRequests:
    """Matches a session's replies to its requests."""

    def __init__(self) -> None:
        self._readers: dict[str, ReplyReader] = {}
        self._numbers = itertools.count(1)

    def add(
        self, request: Request, reader: ReplyReader, parameters: Mapping[str, Parameter]
    ) -> Request:
        merged = {**request.options.parameters, **_checked_parameters(parameters)}
        options = dataclasses.replace(request.options, parameters=merged)
        request = request._replace(id=str(next(self._numbers)), options=options)
        self._readers[request.id] = reader
        return request

    def read(self, reply: Reply) -> Outputs:
        reader = self._readers.pop(reply.id, None) if reply.final else self._readers.get(reply.id)
        if reader and not reply.error:
            return reader.outputs(reply)
        error = reply.error or RemoteError(f"the server answered an unknown request {reply.id!r}")
        error.request_id = reply.id
        raise error


class SequenceBase:
    def __init__(self, sequence_id: int | str | None) -> None:
        # 63 bits, since a model may take the id as INT64. Zero means no sequence.
        self.id = secrets.randbits(63) or 1 if sequence_id is None else sequence_id
        self._started = False

    def _flags(self, *, end: bool = False) -> dict[str, Parameter]:
        return {"sequence_id": self.id, "sequence_start": not self._started, "sequence_end": end}


def _checked_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not 0 < timeout <= 1e9:
        raise InvalidRequest(f"timeout must be seconds above 0 and at most 1e9, got {timeout}")
    return timeout


def _checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """gRPC's rules, stricter than HTTP's. A value may be a secret, so no error shows it."""
    for name, value in headers.items():
        if not re.fullmatch(r"[\w.-]+", name, re.ASCII) or name.lower().endswith("-bin"):
            raise InvalidRequest(f"{name!r} cannot be the name of a header")
        if not isinstance(value, str) or not (value.isascii() and value.isprintable()):
            raise InvalidRequest(f"header {name!r} must be a string of printable ASCII")
    return {name.lower(): value for name, value in headers.items()}


def _checked_parameters(parameters: Mapping[str, Parameter]) -> Mapping[str, Parameter]:
    for key, value in parameters.items():
        is_too_wide = isinstance(value, int) and not -1 << 63 <= value < 1 << 64
        if is_too_wide or not isinstance(value, Parameter):
            raise InvalidRequest(
                f"parameter {key!r} must be a bool, a 64-bit integer, a float or a string, "
                f"got {value!r:.200}"
            )
    return parameters
