"""The methods of `inference.GRPCInferenceService` that describe the server and its models."""

from collections.abc import Iterable

from inferlane import __version__
from inferlane.core.errors import Code, InferenceError, printable
from inferlane.core.spec import ModelSpec, TensorSpec
from inferlane.grpc_api.status import Context, abort
from inferlane.repository.loader import Served
from inferlane.repository.repository import Repository, State
from inferlane_protocol import inference_pb2 as pb

_EXTENSIONS = ("model_configuration", "parameters")


class Servicer:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    async def ServerLive(
        self, request: pb.ServerLiveRequest, context: Context
    ) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(
        self, request: pb.ServerReadyRequest, context: Context
    ) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=await self._repository.is_ready())

    async def ModelReady(
        self, request: pb.ModelReadyRequest, context: Context
    ) -> pb.ModelReadyResponse:
        try:
            model = self._repository.find(request.name, request.version)
        except InferenceError as error:
            if error.code is Code.INVALID_ARG:  # the version is not a number
                await abort(context, error)
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=await model.is_ready())

    async def ServerMetadata(
        self, request: pb.ServerMetadataRequest, context: Context
    ) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(
            name="inferlane", version=__version__, extensions=_EXTENSIONS
        )

    async def ModelMetadata(
        self, request: pb.ModelMetadataRequest, context: Context
    ) -> pb.ModelMetadataResponse:
        spec = (await self._served(request.name, request.version, context)).servable.spec
        return pb.ModelMetadataResponse(
            name=spec.name,
            versions=[spec.version] if request.version else self._repository.versions(spec.name),
            platform=spec.platform,
            inputs=_describe(spec, spec.inputs.values()),
            outputs=_describe(spec, spec.outputs.values()),
        )

    async def ModelConfig(
        self, request: pb.ModelConfigRequest, context: Context
    ) -> pb.ModelConfigResponse:
        served = await self._served(request.name, request.version, context)
        return pb.ModelConfigResponse(config=served.config)

    async def RepositoryIndex(
        self, request: pb.RepositoryIndexRequest, context: Context
    ) -> pb.RepositoryIndexResponse:
        if request.repository_name:
            text = "'repository_name' specification is not supported; leave it out to list all"
            await abort(context, InferenceError(Code.UNSUPPORTED, text))
        response = pb.RepositoryIndexResponse()
        for name, version, state, reason in await self._repository.index():
            if state is State.READY or not request.ready:
                response.models.add(
                    name=printable(name), version=version, state=state, reason=printable(reason)
                )
        return response

    async def _served(self, name: str, version: str, context: Context) -> Served:
        try:
            return self._repository.served(name, version)
        except InferenceError as error:
            await abort(context, error)


def _describe(
    spec: ModelSpec, tensors: Iterable[TensorSpec]
) -> list[pb.ModelMetadataResponse.TensorMetadata]:
    return [
        pb.ModelMetadataResponse.TensorMetadata(
            name=tensor.name, datatype=tensor.datatype, shape=spec.full_shape(tensor)
        )
        for tensor in tensors
    ]
