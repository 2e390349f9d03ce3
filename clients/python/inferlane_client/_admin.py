"""The admin client: a server's health, its models, and loading them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from inferlane_client import _endpoint
from inferlane_client._base import connection_options
from inferlane_client._endpoint import Endpoint, Tls
from inferlane_client._errors import InvalidRequest, NotFound
from inferlane_client._messages import ModelMetadata

if TYPE_CHECKING:
    from inferlane_client._grpc_admin import GrpcAdmin
    from inferlane_client._http_admin import HttpAdmin
    from inferlane_protocol.model_config_pb2 import ModelConfig


@dataclass(frozen=True, kw_only=True)
class ModelStatus:
    """One entry of the repository's index."""

    name: str
    version: str
    state: str
    """READY, LOADING, UNLOADING or UNAVAILABLE. Empty if the model has never been loaded."""
    reason: str
    """Why it is not ready, such as the error of its last load."""


@dataclass(frozen=True, kw_only=True)
class ModelStatistics:
    """The running totals of one version of a model."""

    name: str
    version: str
    success_count: int
    failure_count: int
    success_ns: int
    """The time that successful requests spent in the server, `queue_ns` included."""
    queue_ns: int
    batch_counts: Mapping[int, int]
    """For each batch size, how many batches of that size have run."""
    waiting: int | None
    """How many requests are queued now. Only inferlane's gRPC port reports it."""


def _open(endpoint: Endpoint) -> "GrpcAdmin | HttpAdmin":
    # Imported late, so that a program loads only the library that it uses.
    if endpoint.is_grpc:
        from inferlane_client._grpc_admin import GrpcAdmin

        return GrpcAdmin(endpoint)
    from inferlane_client._http_admin import HttpAdmin

    return HttpAdmin(endpoint)


class AdminClient:
    """Inspects a server, and loads and unloads its models. Threads may share it.

    `url` is `grpc://HOST:PORT`, or the same with grpcs, http or https. It connects at its first
    call. `timeout` is the seconds that each call may take. With no `version`, a call is about the
    newest one that is served.
    """

    def __init__(
        self,
        url: str,
        *,
        timeout: float | None = None,
        token: str | None = None,
        headers: Mapping[str, str] | None = None,
        tls: Tls | None = None,
    ) -> None:
        endpoint = _endpoint.parse_server(url, tls)
        self._options = connection_options(timeout, token, headers)
        self._transport = _open(endpoint)

    def is_live(self) -> bool:
        """Like every call, this raises `Unavailable` if the server cannot be reached."""
        return self._transport.is_live(self._options)

    def is_ready(self) -> bool:
        return self._transport.is_ready(self._options)

    def is_model_ready(self, name: str, version: int | str = "") -> bool:
        """False too if the server has no such model."""
        try:
            return self._transport.is_model_ready(_name(name), _version(version), self._options)
        except NotFound:  # as some other v2 servers answer
            return False

    def index(self) -> list[ModelStatus]:
        """Every model in the repository, loaded or not, with an entry for each known version."""
        return [
            ModelStatus(name=each.name, version=each.version, state=each.state, reason=each.reason)
            for each in self._transport.index(self._options).models
        ]

    def metadata(self, name: str, version: int | str = "") -> ModelMetadata:
        return self._transport.metadata(_name(name), _version(version), self._options)

    def config(self, name: str, version: int | str = "") -> "ModelConfig":
        """The config that the model runs with, so with its defaults filled in."""
        return self._transport.config(_name(name), _version(version), self._options)

    def statistics(self, name: str, version: int | str = "") -> ModelStatistics:
        name, version = _name(name), _version(version)
        answer, waiting = self._transport.statistics(name, version, self._options)
        if not answer.model_stats:
            raise NotFound(f"the server has no statistics for model {name!r}")
        served = [each.version for each in answer.model_stats if each.version.isdecimal()]
        if served and not version:
            # That answer covers every version, and so has no queue length.
            return self.statistics(name, max(served, key=int))
        model = answer.model_stats[0]
        return ModelStatistics(
            name=model.name,
            version=model.version,
            success_count=model.inference_stats.success.count,
            failure_count=model.inference_stats.fail.count,
            success_ns=model.inference_stats.success.ns,
            queue_ns=model.inference_stats.queue.ns,
            batch_counts={each.batch_size: each.compute_infer.count for each in model.batch_stats},
            waiting=waiting,
        )

    def load(self, name: str) -> None:
        """Load or reload the model, and wait until it is ready. Needs explicit model control."""
        self._transport.load(_name(name), self._options)

    def unload(self, name: str) -> None:
        """May return before the model's `finalize` has run. Needs explicit model control."""
        self._transport.unload(_name(name), self._options)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


# Checked here because gRPC and HTTP would each answer a bad name or version in their own way.


def _name(name: str) -> str:
    if not (isinstance(name, str) and name):
        raise InvalidRequest(f"a model's name must be a string that is not empty, got {name!r}")
    return name


def _version(version: int | str) -> str:
    text = str(version)
    if text and not (text.isascii() and text.isdecimal()):
        raise InvalidRequest(f"a model's version must be a whole number, got {version!r}")
    return text
