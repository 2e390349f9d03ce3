"""Requests and replies, independent of the transport."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from inferlane_client._errors import RemoteError

Parameter: TypeAlias = bool | int | float | str
Shape: TypeAlias = tuple[int, ...]


class TensorMetadata(NamedTuple):
    name: str
    datatype: str
    shape: Shape
    """-1 is a dimension of any size."""


class ModelMetadata(NamedTuple):
    name: str
    platform: str
    inputs: tuple[TensorMetadata, ...]
    outputs: tuple[TensorMetadata, ...]


def is_hosted(model: ModelMetadata) -> bool:
    """Hosted LitServe and KServe models take and give tensors that their metadata does not list."""
    return model.platform in ("litserve", "kserve")


JSON_TYPE = "application/json"


def tensor_parameter(key: str, tensor: str) -> str:
    """The key under which a tensor's own parameter travels in a request or a response."""
    return f"inferlane.{key}.{tensor}"


class Tensor(NamedTuple):
    name: str
    datatype: str
    shape: Shape
    data: bytes | memoryview


@dataclass(frozen=True)
class Options:
    timeout: float | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()


class Request(NamedTuple):
    model: ModelMetadata
    version: str
    inputs: list[Tensor]
    options: Options
    id: str = ""


class Reply(NamedTuple):
    outputs: list[Tensor]
    parameters: dict[str, Parameter]
    id: str = ""
    final: bool = True
    error: RemoteError | None = None
