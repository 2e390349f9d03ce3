"""A model that runs in the caller's process."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from inferlane.core.errors import LoadError, StartupError
from inferlane.testing._callees import StandIn
from inferlane.testing._loading import Loaded
from inferlane.testing._transport import LocalTransport
from inferlane_client import ModelError, Outputs, RemoteModel
from inferlane_client._base import ModelBase


class LocalModel(RemoteModel):
    """The Python, torch or ONNX model in the folder `path`, with no server. Close it to finalize.

    `callees` stands in for the models that it calls. Each is a function from a dict of numpy
    arrays to another, or a generator of them. `version` is the newest served one unless given.
    An exception in the model is the `__cause__` of the `ModelError` that is raised for it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        version: int | None = None,
        callees: Mapping[str, StandIn] | None = None,
        timeout: float | None = None,
    ) -> None:
        ModelBase.__init__(self, "grpc://local", timeout, None, None, None)  # nothing connects
        try:
            model = Loaded(Path(path), version, dict(callees or {}))
        except (LoadError, StartupError) as error:
            raise ModelError(str(error)) from error.__cause__
        self._transport = self._local = LocalTransport(model)
        self.metadata = self._local.metadata

    def batch(self, requests: Iterable[Mapping[str, Any]]) -> list[Outputs]:
        """Like `infer` for each, but the model gets them all in one call of `execute`."""
        prepared = [self._prepare(self.metadata, (), inputs) for inputs in requests]
        replies = self._local.batch([request for request, _ in prepared])
        return [reader.outputs(reply) for (_, reader), reply in zip(prepared, replies, strict=True)]
