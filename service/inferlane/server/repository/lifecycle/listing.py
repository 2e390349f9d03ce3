"""What clients can see of one model."""

from collections.abc import Mapping
from typing import NamedTuple

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Servable
from inferlane_protocol.model_config_pb2 import ModelConfig


class Served(NamedTuple):
    servable: Servable
    config: ModelConfig


class Listing(NamedTuple):
    name: str
    versions: Mapping[str, Served]  # oldest first
    split: Served | None  # for the calls that name no version, if the versions have weights
    is_loading: bool
    has_failed: bool
    starting_backend: str  # while its workers are being started

    @property
    def alias(self) -> str:
        return self.served("").servable.spec.signature.alias if self.versions else ""

    def served(self, version: str) -> Served:
        """The given version. For "" it is the split, or else the newest. Raises InferenceError."""
        unknown, versions = f"Request for unknown model: '{self.name}'", self.versions
        if not versions and self.is_loading:
            raise InferenceError(Code.UNAVAILABLE, f"model '{self.name}' is still loading")
        if not versions:
            which = f"version {version} is not found" if version else "has no available versions"
            cause = "it failed to load, and the repository index says why"
            if not self.has_failed:
                cause = "it was unloaded"
            raise InferenceError(Code.NOT_FOUND, f"{unknown} {which}; {cause}")
        if self.split and not version:
            return self.split
        key = str(int(version)) if version else [*versions][-1]
        if key not in versions:
            raise InferenceError(
                Code.NOT_FOUND,
                f"{unknown} version {key} is not found; it serves {', '.join(versions)}",
            )
        return versions[key]
