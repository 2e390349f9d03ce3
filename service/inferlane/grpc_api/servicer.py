"""The methods of `inference.GRPCInferenceService`, but for the two that infer."""

from collections.abc import Mapping
from typing import Any

from inferlane.api.service import Service
from inferlane.grpc_api.requests import chosen
from inferlane_protocol import inference_pb2 as pb

_LOG_FIELDS = {bool: "bool_param", int: "uint32_param", str: "string_param"}

Fields = Mapping[str, Any]


class Servicer:
    """Each method returns the fields of its response, or raises InferenceError."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def ServerLive(self, request: pb.ServerLiveRequest) -> Fields:
        return {"live": True}

    async def ServerReady(self, request: pb.ServerReadyRequest) -> Fields:
        return {"ready": await self._service.repository.is_ready()}

    async def ModelReady(self, request: pb.ModelReadyRequest) -> Fields:
        return {"ready": await self._service.is_model_ready(request.name, request.version)}

    async def ServerMetadata(self, request: pb.ServerMetadataRequest) -> Fields:
        return self._service.server_metadata()

    async def ModelMetadata(self, request: pb.ModelMetadataRequest) -> Fields:
        return self._service.model_metadata(request.name, request.version)

    async def ModelConfig(self, request: pb.ModelConfigRequest) -> Fields:
        return {"config": self._service.repository.served(request.name, request.version).config}

    async def ModelStatistics(self, request: pb.ModelStatisticsRequest) -> Fields:
        return self._service.model_statistics(request.name, request.version)

    async def RepositoryIndex(self, request: pb.RepositoryIndexRequest) -> Fields:
        return {"models": await self._service.index(request.repository_name, request.ready)}

    async def RepositoryModelLoad(self, request: pb.RepositoryModelLoadRequest) -> Fields:
        parameters = chosen(request.parameters)
        await self._service.load(request.repository_name, request.model_name, parameters)
        return {}

    async def RepositoryModelUnload(self, request: pb.RepositoryModelUnloadRequest) -> Fields:
        parameters = chosen(request.parameters)
        await self._service.unload(request.repository_name, request.model_name, parameters)
        return {}

    async def SystemSharedMemoryStatus(self, request: pb.SystemSharedMemoryStatusRequest) -> Fields:
        return {"regions": {r["name"]: r for r in self._service.regions.status(request.name)}}

    async def SystemSharedMemoryRegister(
        self, request: pb.SystemSharedMemoryRegisterRequest
    ) -> Fields:
        self._service.regions.register(request.name, request.key, request.offset, request.byte_size)
        return {}

    async def SystemSharedMemoryUnregister(
        self, request: pb.SystemSharedMemoryUnregisterRequest
    ) -> Fields:
        self._service.regions.unregister(request.name)
        return {}

    async def CudaSharedMemoryStatus(self, request: pb.CudaSharedMemoryStatusRequest) -> Fields:
        regions = self._service.cuda_shared_memory_status(request.name)
        return {"regions": {region["name"]: region for region in regions}}

    async def CudaSharedMemoryRegister(self, request: pb.CudaSharedMemoryRegisterRequest) -> Fields:
        self._service.register_cuda_shared_memory()

    async def CudaSharedMemoryUnregister(
        self, request: pb.CudaSharedMemoryUnregisterRequest
    ) -> Fields:
        return {}  # there is none, and clients call this whenever they start

    async def TraceSetting(self, request: pb.TraceSettingRequest) -> Fields:
        self._service.trace_settings()

    async def LogSettings(self, request: pb.LogSettingsRequest) -> Fields:
        settings = self._service.logs.update(chosen(request.settings))
        return {"settings": {k: {_LOG_FIELDS[type(v)]: v} for k, v in settings.items()}}
