"""What the front end and the runtimes for LitServe and KServe agree on.

A call to such a model's own HTTP route is an ordinary request. Its body is the one input, and its
method and path are among its headers. The parameters of its first response complete the answer.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias, TypeVar

from inferlane.core.errors import Code

T = TypeVar("T")

LITSERVE, KSERVE = "litserve", "kserve"
HOSTED = (LITSERVE, KSERVE)

Headers: TypeAlias = tuple[tuple[str, str], ...]  # names in lower case

# No client can send a header with such a name.
METHOD, PATH, PEER = ":method", ":path", ":peer"
BODY = "body"
STATUS, HEADERS, ERROR_BODY = "status", "headers", "error_body"

# Settings in a config's `parameters`. Requests may set the last one too.
API_INDEX = "inferlane.api_index"
CLASS_NAME = "inferlane.model_class_name"
SCRIPT_ARGUMENTS = "inferlane.script_args"
PAYLOAD = "inferlane.kserve_payload"
ARRAYS = "inferlane.arrays"

PLAN_KEY = "inferlane_plan"  # beside the fields of a completed config

TENSOR_PARAMETERS = ("list", "content_type")

_CODES = {
    401: Code.UNAUTHENTICATED,
    403: Code.PERMISSION_DENIED,
    404: Code.NOT_FOUND,
    413: Code.RESOURCE_EXHAUSTED,
    429: Code.RESOURCE_EXHAUSTED,
    501: Code.UNSUPPORTED,
    503: Code.UNAVAILABLE,
    504: Code.DEADLINE_EXCEEDED,
}


class Plan(NamedTuple):
    """What a script asks of its server, for one of its APIs."""

    routes: tuple[tuple[str, str], ...] = ()  # method and path
    health_path: str = ""
    own_name: str = ""  # by which its callers know it
    siblings: tuple[str, ...] = ()  # the names or paths of all of the script's APIs
    workers: int = 1  # on each device
    gpus: tuple[int, ...] | None = None  # empty for all of them; None for the CPU
    max_batch: int = 1  # in requests
    batch_delay: float = 0.0
    reads_headers: bool = False


def tensor_parameter(key: str, tensor: str) -> str:
    """Only hosted models have any, so they travel among those of the request or response."""
    return f"inferlane.{key}.{tensor}"


def code_of(status: int) -> Code:
    return _CODES.get(status, Code.INVALID_ARG if 400 <= status < 500 else Code.INTERNAL)


def split_content_types(parameters: Mapping[str, T]) -> tuple[dict[str, T], dict[str, T]]:
    """A response's own parameters, and the content type of each output that has one."""
    prefix = tensor_parameter("content_type", "")
    types = {k.removeprefix(prefix): v for k, v in parameters.items() if k.startswith(prefix)}
    return without_hints(parameters), types


def hints_of(parameters: Mapping[str, T], tensor: str) -> tuple[tuple[str, T], ...]:
    """The parameters of one tensor, from among those of its request or response."""
    names = {key: tensor_parameter(key, tensor) for key in TENSOR_PARAMETERS}
    return tuple((key, parameters[name]) for key, name in names.items() if name in parameters)


def without_hints(parameters: Mapping[str, T]) -> dict[str, T]:
    prefixes = tuple(tensor_parameter(key, "") for key in TENSOR_PARAMETERS)
    return {key: value for key, value in parameters.items() if not key.startswith(prefixes)}
