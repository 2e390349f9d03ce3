"""The v2 routes that do not infer. Each returns a JSON document, or None for an empty body."""

import base64
import json
from typing import Any

from inferlane.api.service import Service
from inferlane.core.errors import invalid
from inferlane.http_api import fields
from inferlane.repository.config_json import to_json
from inferlane.repository.overrides import FILE_PREFIX

Body = dict[str, Any]


async def server_metadata(service: Service, body: Body) -> object:
    return service.server_metadata()


async def model_metadata(service: Service, body: Body, name: str, version: str) -> object:
    return service.model_metadata(name, version)


async def model_config(service: Service, body: Body, name: str, version: str) -> object:
    return json.loads(to_json(service.repository.served(name, version).config))


async def statistics(service: Service, body: Body, name: str = "", version: str = "") -> object:
    return service.model_statistics(name, version)


async def index(service: Service, body: Body, repository: str) -> object:
    """Triton's HTTP index ignores the repository's name, unlike its other calls."""
    return await service.index("", fields.optional(body, "ready", bool, "the request"))


async def load(service: Service, body: Body, repository: str, name: str) -> None:
    parameters = fields.optional(body, "parameters", dict, "the request")
    for key, value in parameters.items():
        if key.startswith(FILE_PREFIX):
            text = fields.checked(value, str, f"load parameter '{key}'")
            try:
                parameters[key] = base64.b64decode("".join(text.split()), validate=True)
            except ValueError as error:
                raise invalid(f"load parameter '{key}' is not base64: {error}") from None
    await service.load(repository, name, parameters)


async def unload(service: Service, body: Body, repository: str, name: str) -> None:
    await service.unload(repository, name, fields.optional(body, "parameters", dict, "the request"))


async def region_status(service: Service, body: Body, name: str) -> object:
    return service.regions.status(name)


async def register_region(service: Service, body: Body, name: str) -> None:
    where = "the shared memory register request"
    service.regions.register(
        name,
        fields.required(body, "key", str, where),
        fields.optional(body, "offset", int, where),
        fields.required(body, "byte_size", int, where),
    )


async def unregister_region(service: Service, body: Body, name: str) -> None:
    service.regions.unregister(name)


async def cuda_region_status(service: Service, body: Body, name: str) -> object:
    return service.cuda_shared_memory_status(name)


async def register_cuda_region(service: Service, body: Body, name: str) -> None:
    service.register_cuda_shared_memory()


async def unregister_cuda_region(service: Service, body: Body, name: str) -> None:
    """There is none, and clients call this whenever they start."""


async def trace_settings(service: Service, body: Body, *model: str) -> None:
    service.trace_settings()


async def log_settings(service: Service, body: Body) -> object:
    return service.logs.update(body)
