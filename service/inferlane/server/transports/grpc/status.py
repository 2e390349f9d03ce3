"""Turns our errors into gRPC statuses."""

from typing import Any, NoReturn, TypeAlias

import grpc

from inferlane.core.errors import Code, InferenceError, printable

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

# Every other code has the same name in gRPC.
_RENAMED = {Code.INVALID_ARG: "INVALID_ARGUMENT", Code.UNSUPPORTED: "UNIMPLEMENTED"}

# Details travel percent-encoded in a trailer. Clients drop trailers past 8 KB, status and all.
_MAX_DETAILS_BYTES = 4096


async def abort(context: Context, error: InferenceError) -> NoReturn:
    status = grpc.StatusCode[_RENAMED.get(error.code, error.code.name)]
    await context.abort(status, _details(error.message))


def _details(message: str) -> str:
    text = printable(message[: _MAX_DETAILS_BYTES + 1]).replace("\0", "\\0")
    size = 0
    for index, character in enumerate(text):
        plain = " " <= character <= "~" and character != "%"
        size += 1 if plain else 3 * len(character.encode())
        if size > _MAX_DETAILS_BYTES:
            return text[:index] + "... (cut short)"
    return text
