"""The v2 routes for the control plane. Each returns a JSON document, or None."""

import base64
from typing import Any

from inferlane.core.errors import invalid
from inferlane.server.api.service import Service
from inferlane.server.repository.discovery.overrides import FILE_PREFIX
from inferlane.server.transports.http import fields

Body = dict[str, Any]

# These bodies come back whole to the event loop, however large, so they must have few parts.
_MAX_PARTS = 1 << 17


def read(data: bytes) -> Body:
    if sum(map(data.count, b",[{")) > _MAX_PARTS:
        raise invalid(f"the request has more than {_MAX_PARTS} commas and opening brackets")
    return fields.document(data) if data.strip() else {}


def read_load(data: bytes) -> Body:
    """With its files decoded."""
    body = read(data)
    parameters = fields.optional(body, "parameters", dict, "the request")
    for key, value in parameters.items():
        if key.startswith(FILE_PREFIX):
            what = f"load parameter '{key}'"
            parameters[key] = _decoded(fields.checked(value, str, what), what)
    return body


def _decoded(text: str, what: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise invalid(f"{what} is not base64: {error}") from None


async def index(service: Service, body: Body, repository: str) -> object:
    """Triton's HTTP index ignores the repository's name, unlike its other calls."""
    return await service.index("", fields.optional(body, "ready", bool, "the request"))


async def load(service: Service, body: Body, repository: str, name: str) -> None:
    await service.load(repository, name, fields.optional(body, "parameters", dict, "the request"))


async def unload(service: Service, body: Body, repository: str, name: str) -> None:
    await service.unload(repository, name, fields.optional(body, "parameters", dict, "the request"))


async def statistics(service: Service, body: Body, name: str = "", version: str = "") -> object:
    return await service.control.statistics(name, version)


async def region_status(service: Service, body: Body, name: str) -> object:
    return await service.control.region_status(name)


async def cuda_region_status(service: Service, body: Body, name: str) -> object:
    return await service.control.cuda_region_status(name)


async def register_region(service: Service, body: Body, name: str) -> None:
    where = "the shared memory register request"
    await service.control.register_region(
        name,
        fields.required(body, "key", str, where),
        fields.optional(body, "offset", int, where),
        fields.required(body, "byte_size", int, where),
    )


async def unregister_region(service: Service, body: Body, name: str) -> None:
    await service.control.unregister_region(name)


async def register_cuda_region(service: Service, body: Body, name: str) -> None:
    where = "the CUDA shared memory register request"
    text = fields.required(
        fields.required(body, "raw_handle", dict, where), "b64", str, "'raw_handle'"
    )
    await service.control.register_cuda_region(
        name,
        _decoded(text, "'b64' of 'raw_handle'"),
        fields.required(body, "device_id", int, where),
        fields.required(body, "byte_size", int, where),
    )


async def unregister_cuda_region(service: Service, body: Body, name: str) -> None:
    await service.control.unregister_cuda_region(name)


async def trace_settings(service: Service, body: Body, *model: str) -> None:
    service.trace_settings()


async def log_settings(service: Service, body: Body) -> object:
    return await service.control.update_log_settings(body)
