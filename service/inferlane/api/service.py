"""Every call of the protocol but inference. Answers are in the protocol's JSON form.

A method raises InferenceError to refuse.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from inferlane import __version__
from inferlane.api import statistics
from inferlane.api.access import Access
from inferlane.api.interception import intercepted
from inferlane.api.log_settings import LogSettings
from inferlane.api.observing import Observer
from inferlane.api.shared_memory import Regions
from inferlane.core.errors import Code, InferenceError, invalid, printable
from inferlane.core.redaction import redacted
from inferlane.core.request import Catalog
from inferlane.core.spec import ModelSpec, TensorSpec
from inferlane.repository.entry import State
from inferlane.repository.overrides import FILE_PREFIX
from inferlane.repository.repository import Repository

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
_NO_CUDA_MEMORY = "inferlane does not support CUDA shared memory; use system shared memory"


class Service:
    def __init__(
        self,
        repository: Repository,
        regions: Regions,
        logs: LogSettings,
        access: Access | None,
        observer: Observer | None,
    ) -> None:
        self.repository = repository
        self.access = access
        self.observer = observer
        # Where clients' requests find their models.
        self.catalog: Catalog = intercepted(repository, access.withhold) if access else repository
        if observer:
            self.catalog = intercepted(self.catalog, observer.intercept)
        self.regions = regions
        self.logs = logs

    def server_metadata(self) -> dict[str, Any]:
        shared_memory = ["system_shared_memory"] if self.regions.allowed else []
        extensions = [*_EXTENSIONS, *shared_memory]
        return {"name": "inferlane", "version": __version__, "extensions": extensions}

    async def is_model_ready(self, name: str, version: str) -> bool:
        try:
            model = self.repository.find(name, version)
        except InferenceError as error:
            if error.code is Code.INVALID_ARG:  # the version is not a number
                raise
            return False
        return await model.is_ready()

    def model_metadata(self, name: str, version: str) -> dict[str, Any]:
        spec = self.repository.find(name, version).spec
        served = [model.servable.spec.version for model in self.repository.all_served(spec.name)]
        return {
            "name": spec.name,
            "versions": [spec.version] if version else served,
            "platform": spec.platform,
            "inputs": _describe(spec, spec.inputs.values()),
            "outputs": _describe(spec, spec.outputs.values()),
        }

    def model_statistics(self, name: str, version: str) -> dict[str, Any]:
        """Of every model if the name is empty, and of every version if that is."""
        try:
            models = [self.repository.find(name, version)] if name else []
        except InferenceError as error:
            raise invalid(f"requested model '{name}' is not available: {error}") from None
        if not (name and version):
            found = self.repository.all_served(models[0].spec.name if name else None)
            models = [served.servable for served in found]
        return {"model_stats": [statistics.describe(model) for model in models]}

    async def index(self, repository_name: str, ready: bool) -> list[dict[str, str]]:
        _refuse_repository_name(repository_name)
        statuses = await self.repository.index()
        if self.access and not self.access.caller_may_control():
            statuses = [s._replace(reason=redacted(s.reason.partition("\n")[0])) for s in statuses]
        return [
            {key: printable(value) for key, value in status._asdict().items() if value}
            for status in statuses
            if status.state is State.READY or not ready
        ]

    async def load(self, repository_name: str, name: str, parameters: Mapping[str, Any]) -> None:
        """A file's content is bytes by now, whichever way it travelled."""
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
        await self.repository.load(name, parameters.get("config", ""), files)

    async def unload(self, repository_name: str, name: str, parameters: Mapping[str, Any]) -> None:
        _refuse_repository_name(repository_name)
        dependents = parameters.get("unload_dependents", False)
        if not isinstance(dependents, bool):
            raise invalid("invalid value type for 'unload_dependents' parameter, expected a bool")
        await self.repository.unload(name, dependents)

    def cuda_shared_memory_status(self, name: str) -> list[dict[str, Any]]:
        if name:
            raise InferenceError(
                Code.NOT_FOUND,
                f"Unable to find cuda shared memory region: '{name}'; {_NO_CUDA_MEMORY}",
            )
        return []

    def register_cuda_shared_memory(self) -> NoReturn:
        raise InferenceError(Code.UNSUPPORTED, _NO_CUDA_MEMORY)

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
