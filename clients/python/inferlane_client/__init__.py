"""Call a model on a v2 inference server as if it were a local function.

model = RemoteModel("grpc://localhost:8001/resnet")
scores = model(images)

`AdminClient` inspects a server, and loads and unloads its models.
"""

from inferlane_client._admin import AdminClient, ModelStatistics, ModelStatus
from inferlane_client._async_model import AsyncRemoteModel, AsyncSequence, AsyncSession, AsyncStream
from inferlane_client._endpoint import Tls
from inferlane_client._errors import (
    AccessDenied,
    Cancelled,
    DeadlineExceeded,
    InvalidRequest,
    ModelError,
    NotFound,
    RemoteError,
    Unavailable,
    Unsupported,
)
from inferlane_client._messages import ModelMetadata, TensorMetadata
from inferlane_client._model import RemoteModel, Sequence, Session, Stream
from inferlane_client._outputs import Outputs

__all__ = [
    "AccessDenied",
    "AdminClient",
    "AsyncRemoteModel",
    "AsyncSequence",
    "AsyncSession",
    "AsyncStream",
    "Cancelled",
    "DeadlineExceeded",
    "InvalidRequest",
    "ModelError",
    "ModelMetadata",
    "ModelStatistics",
    "ModelStatus",
    "NotFound",
    "Outputs",
    "RemoteError",
    "RemoteModel",
    "Sequence",
    "Session",
    "Stream",
    "TensorMetadata",
    "Tls",
    "Unavailable",
    "Unsupported",
]
