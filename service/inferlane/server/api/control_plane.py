"""The calls that read or change what a server has only once, however many front ends it has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from inferlane.core.errors import InferenceError, invalid
from inferlane.server.api import statistics
from inferlane.server.api.shared_memory import Regions
from inferlane.server.observability.log_settings import LogSettings
from inferlane.server.repository.lifecycle.entry import Status
from inferlane.server.repository.repository import Repository
from inferlane.server.scheduling.split import Split


@dataclass(eq=False)
class ControlPlane:
    """A method raises InferenceError to refuse.

    A front end calls these by name from its own process. So each is a coroutine, and its arguments
    and its result can be pickled.
    """

    _repository: Repository
    _regions: Regions
    _logs: LogSettings

    async def is_live(self) -> bool:
        """Asked of the scheduler, so that a probe fails if that hangs behind its front ends."""
        return True

    async def is_ready(self) -> bool:
        return await self._repository.is_ready()

    async def is_model_ready(self, name: str, version: str) -> bool:
        return await self._repository.is_model_ready(name, version)

    async def choose_version(self, name: str) -> str:
        model = self._repository.find(name, "")
        return model.choose() if isinstance(model, Split) else ""

    async def statistics(self, name: str, version: str) -> dict[str, Any]:
        """Of every model if the name is empty, and of every version if that is."""
        try:
            models = [self._repository.find(name, version)] if name else []
        except InferenceError as error:
            raise invalid(f"requested model '{name}' is not available: {error}") from None
        if not (name and version):
            found = self._repository.all_served(models[0].spec.name if name else None)
            models = [served.servable for served in found]
        return {"model_stats": [statistics.describe(model) for model in models]}

    async def waiting_requests(self, name: str, version: str) -> int:
        return self._repository.find(name, version).backlog().requests

    async def index(self) -> list[Status]:
        return await self._repository.index()

    async def load(self, name: str, config: str, files: Mapping[str, bytes]) -> None:
        await self._repository.load(name, config, files)

    async def unload(self, name: str, dependents: bool) -> None:
        await self._repository.unload(name, dependents)

    async def region_status(self, name: str) -> list[dict[str, Any]]:
        return self._regions.status(name)

    async def register_region(self, name: str, key: str, offset: int, byte_size: int) -> None:
        self._regions.register(name, key, offset, byte_size)

    async def unregister_region(self, name: str) -> None:
        self._regions.unregister(name)

    async def cuda_region_status(self, name: str) -> list[dict[str, Any]]:
        return self._regions.status(name, cuda=True)

    async def register_cuda_region(
        self, name: str, handle: bytes, device_id: int, byte_size: int
    ) -> None:
        await self._regions.register_cuda(name, handle, device_id, byte_size)

    async def unregister_cuda_region(self, name: str) -> None:
        await self._regions.unregister_cuda(name)

    async def update_log_settings(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return self._logs.update(changes)
