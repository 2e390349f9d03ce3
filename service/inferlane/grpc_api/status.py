"""Turns our errors into gRPC statuses."""

from typing import Any, NoReturn, TypeAlias

import grpc

from inferlane.core.errors import Code, InferenceError, printable

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_STATUSES = {
    Code.UNKNOWN: grpc.StatusCode.UNKNOWN,
    Code.INTERNAL: grpc.StatusCode.INTERNAL,
    Code.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Code.INVALID_ARG: grpc.StatusCode.INVALID_ARGUMENT,
    Code.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Code.UNSUPPORTED: grpc.StatusCode.UNIMPLEMENTED,
    Code.ALREADY_EXISTS: grpc.StatusCode.ALREADY_EXISTS,
    Code.CANCELLED: grpc.StatusCode.CANCELLED,
    Code.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Code.PERMISSION_DENIED: grpc.StatusCode.PERMISSION_DENIED,
    Code.RESOURCE_EXHAUSTED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Code.DEADLINE_EXCEEDED: grpc.StatusCode.DEADLINE_EXCEEDED,
}

# Details travel percent-encoded in a trailer. Clients drop trailers past 8 KB, status and all.
_MAX_DETAILS_BYTES = 4096


async def abort(context: Context, error: InferenceError) -> NoReturn:
    await context.abort(_STATUSES[error.code], _details(error.message))


def _details(message: str) -> str:
    text = printable(message[: _MAX_DETAILS_BYTES + 1]).replace("\0", "\\0")
    size = 0
    for index, character in enumerate(text):
        plain = " " <= character <= "~" and character != "%"
        size += 1 if plain else 3 * len(character.encode())
        if size > _MAX_DETAILS_BYTES:
            return text[:index] + "... (cut short)"
    return text
