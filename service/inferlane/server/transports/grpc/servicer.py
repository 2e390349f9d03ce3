"""The methods of `inference.GRPCInferenceService`, except the two that infer."""

import contextlib
from collections.abc import Mapping
from typing import Any

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass

from inferlane.core.errors import InferenceError
from inferlane.server.api.service import Service
from inferlane.server.transports.grpc.messages import SMALL_LIMIT, decode
from inferlane.server.transports.grpc.requests import parameter_values
from inferlane.server.transports.grpc.status import Context, abort
from inferlane_protocol import inference_pb2 as pb

_WAITING = "inferlane-waiting-requests"
_LOG_FIELDS = {bool: "bool_param", int: "uint32_param", str: "string_param"}

Fields = Mapping[str, Any]


class Servicer:
    """Each RPC's method returns the fields of its response, or raises InferenceError."""

    def __init__(self, service: Service, max_inflated_bytes: int) -> None:
        self._service = service
        self._control = service.control
        self._max_inflated_bytes = max_inflated_bytes

    async def handle(self, method: MethodDescriptor, data: bytes, context: Context) -> bytes:
        limit = self._max_inflated_bytes
        if method.name != "RepositoryModelLoad":  # which may carry a model's files
            limit = min(limit, SMALL_LIMIT)
        request = await decode(GetMessageClass(method.input_type), data, context, limit)
        try:
            fields = await getattr(self, method.name)(request)
        except InferenceError as error:
            await abort(context, error)
        if isinstance(request, pb.ModelStatisticsRequest) and request.name and request.version:
            # `inferlane models` shows the queue's length, for which the protocol has no field.
            with contextlib.suppress(InferenceError):
                waiting = await self._control.waiting_requests(request.name, request.version)
                context.set_trailing_metadata(((_WAITING, str(waiting)),))
        return GetMessageClass(method.output_type)(**fields).SerializeToString()

    async def ServerLive(self, request: pb.ServerLiveRequest) -> Fields:
        return {"live": await self._control.is_live()}

    async def ServerReady(self, request: pb.ServerReadyRequest) -> Fields:
        return {"ready": await self._service.catalog.is_ready()}

    async def ModelReady(self, request: pb.ModelReadyRequest) -> Fields:
        return {"ready": await self._service.is_model_ready(request.name, request.version)}

    async def ServerMetadata(self, request: pb.ServerMetadataRequest) -> Fields:
        return self._service.server_metadata()

    async def ModelMetadata(self, request: pb.ModelMetadataRequest) -> Fields:
        return await self._service.model_metadata(request.name, request.version)

    async def ModelConfig(self, request: pb.ModelConfigRequest) -> Fields:
        return {"config": await self._service.model_config(request.name, request.version)}

    async def ModelStatistics(self, request: pb.ModelStatisticsRequest) -> Fields:
        return await self._control.statistics(request.name, request.version)

    async def RepositoryIndex(self, request: pb.RepositoryIndexRequest) -> Fields:
        return {"models": await self._service.index(request.repository_name, request.ready)}

    async def RepositoryModelLoad(self, request: pb.RepositoryModelLoadRequest) -> Fields:
        parameters = parameter_values(request.parameters)
        await self._service.load(request.repository_name, request.model_name, parameters)
        return {}

    async def RepositoryModelUnload(self, request: pb.RepositoryModelUnloadRequest) -> Fields:
        parameters = parameter_values(request.parameters)
        await self._service.unload(request.repository_name, request.model_name, parameters)
        return {}

    async def SystemSharedMemoryStatus(self, request: pb.SystemSharedMemoryStatusRequest) -> Fields:
        regions = await self._control.region_status(request.name)
        return {"regions": {region["name"]: region for region in regions}}

    async def SystemSharedMemoryRegister(
        self, request: pb.SystemSharedMemoryRegisterRequest
    ) -> Fields:
        await self._control.register_region(
            request.name, request.key, request.offset, request.byte_size
        )
        return {}

    async def SystemSharedMemoryUnregister(
        self, request: pb.SystemSharedMemoryUnregisterRequest
    ) -> Fields:
        await self._control.unregister_region(request.name)
        return {}

    async def CudaSharedMemoryStatus(self, request: pb.CudaSharedMemoryStatusRequest) -> Fields:
        regions = await self._control.cuda_region_status(request.name)
        return {"regions": {region["name"]: region for region in regions}}

    async def CudaSharedMemoryRegister(self, request: pb.CudaSharedMemoryRegisterRequest) -> Fields:
        await self._control.register_cuda_region(
            request.name, request.raw_handle, request.device_id, request.byte_size
        )
        return {}

    async def CudaSharedMemoryUnregister(
        self, request: pb.CudaSharedMemoryUnregisterRequest
    ) -> Fields:
        await self._control.unregister_cuda_region(request.name)
        return {}

    async def TraceSetting(self, request: pb.TraceSettingRequest) -> Fields:
        self._service.trace_settings()

    async def LogSettings(self, request: pb.LogSettingsRequest) -> Fields:
        settings = await self._control.update_log_settings(parameter_values(request.settings))
        return {"settings": {k: {_LOG_FIELDS[type(v)]: v} for k, v in settings.items()}}
