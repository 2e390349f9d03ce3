"""Every call of the protocol but inference. Responses are in the protocol's JSON form.

A method raises InferenceError to refuse.
"""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from inferlane import __version__
from inferlane.core.errors import Code, InferenceError, invalid, printable
from inferlane.core.redaction import redacted
from inferlane.core.request import Demand, Servable
from inferlane.core.spec import ModelSpec, TensorSpec
from inferlane.server.api.access import Access
from inferlane.server.api.control_plane import ControlPlane
from inferlane.server.api.interception import intercepted
from inferlane.server.api.shared_memory import Regions
from inferlane.server.repository.directory import Directory
from inferlane.server.repository.discovery.overrides import FILE_PREFIX
from inferlane.server.repository.lifecycle.entry import State
from inferlane_protocol.model_config_pb2 import ModelConfig

_EXTENSIONS = (
    "classification",
    "sequence",
    "model_repository",
    "model_repository(unload_dependents)",
    "schedule_policy",
    "model_configuration",
    "binary_tensor_data",
    "parameters",
    "statistics",
    "logging",
)


@dataclass(eq=False)
class Service:
    """All that a transport uses. In a front end's process, the first two reach the scheduler."""

    catalog: Directory
    control: ControlPlane
    regions: Regions | None  # None where the scheduler, in another process, has them
    shared_memory_extensions: Sequence[str]
    access: Access | None
    is_observed: bool  # spans or the log follow each request, so its headers must be noted
    may_read: asyncio.Event | None = None  # clear while a scheduler in another process is behind

    def __post_init__(self) -> None:
        if self.access:
            self.catalog = intercepted(self.catalog, self.access.withhold)

    def server_metadata(self) -> dict[str, Any]:
        extensions = [*_EXTENSIONS, *self.shared_memory_extensions]
        return {"name": "inferlane", "version": __version__, "extensions": extensions}

    async def is_model_ready(self, name: str, version: str) -> bool:
        try:
            self.catalog.find(name, version)
        except InferenceError as error:
            if error.code is Code.INVALID_ARG:  # the version is not a number
                raise
            return False
        return await self.control.is_model_ready(name, version)

    async def pick(self, name: str) -> Servable:
        """One version for all the requests of a call that names none. Raises InferenceError."""
        has_weights = (listing := self.catalog.listing(name)) and listing.split
        return self.catalog.find(
            name, await self.control.choose_version(name) if has_weights else ""
        )

    async def model_metadata(self, name: str, version: str) -> dict[str, Any]:
        await self.catalog.bring_in(name, Demand(is_new_work=False))
        spec = self.catalog.find(name, version).spec
        served = [model.servable.spec.version for model in self.catalog.all_served(spec.name)]
        return {
            "name": spec.name,
            "versions": [spec.version] if version else served,
            "platform": spec.platform,
            "inputs": _describe(spec, spec.inputs.values()),
            "outputs": _describe(spec, spec.outputs.values()),
        }

    async def model_config(self, name: str, version: str) -> ModelConfig:
        await self.catalog.bring_in(name, Demand(is_new_work=False))
        return self.catalog.served(name, version).config

    async def index(self, repository_name: str, ready: bool) -> list[dict[str, str]]:
        _refuse_repository_name(repository_name)
        statuses = await self.control.index()
        if self.access and not self.access.caller_may_control():
            statuses = [s._replace(reason=redacted(s.reason.partition("\n")[0])) for s in statuses]
        return [
            {key: printable(value) for key, value in status._asdict().items() if value}
            for status in statuses
            if status.state is State.READY or not ready
        ]

    async def load(self, repository_name: str, name: str, parameters: Mapping[str, Any]) -> None:
        """Files come as bytes: the HTTP transport has already decoded their base64."""
        _refuse_repository_name(repository_name)
        for key, value in parameters.items():
            if key != "config" and not key.startswith(FILE_PREFIX):
                raise invalid(
                    f"unrecognized load parameter '{key[:200]}'; they are 'config' and "
                    f"'{FILE_PREFIX}<version>/<name>'"
                )
            kind = str if key == "config" else bytes
            if not isinstance(value, kind):
                raise invalid(
                    f"invalid value type for load parameter '{key}', expected {kind.__name__}"
                )
        files = {key: value for key, value in parameters.items() if key != "config"}
        await self.control.load(name, parameters.get("config", ""), files)

    async def unload(self, repository_name: str, name: str, parameters: Mapping[str, Any]) -> None:
        _refuse_repository_name(repository_name)
        dependents = parameters.get("unload_dependents", False)
        if not isinstance(dependents, bool):
            raise invalid("invalid value type for 'unload_dependents' parameter, expected a bool")
        await self.control.unload(name, dependents)

    def trace_settings(self) -> NoReturn:
        raise InferenceError(Code.UNSUPPORTED, "inferlane does not support trace settings")


def _refuse_repository_name(name: str) -> None:
    if name:
        text = "'repository_name' specification is not supported; leave it out"
        raise InferenceError(Code.UNSUPPORTED, text)


def _describe(spec: ModelSpec, tensors: Iterable[TensorSpec]) -> list[dict[str, Any]]:
    return [
        {"name": tensor.name, "datatype": tensor.datatype, "shape": list(spec.full_shape(tensor))}
        for tensor in tensors
    ]
