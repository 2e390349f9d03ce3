"""Reads the files that a config names beside the model: labels, tensor data, an environment."""

import codecs
from pathlib import Path

from inferlane.core import lfs
from inferlane.core.errors import ConfigError

MODEL_DIRECTORY = "$$TRITON_MODEL_DIRECTORY"
ENVIRONMENT = "EXECUTION_ENV_PATH"


def read(path: Path, *where: str | int) -> bytes:
    try:
        content = path.read_bytes()
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(f"cannot read {path}: {cause}", *where) from None
    if lfs.is_pointer(content):
        raise ConfigError(lfs.complaint(path), *where)
    return content


def labels(path: Path, *where: str | int) -> tuple[bytes, ...]:
    """Kept as bytes: as on Triton, clients get labels in the encoding of the file."""
    content = read(path, *where)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", "replace").encode()
    return tuple(content.removeprefix(codecs.BOM_UTF8).splitlines())


def environment(value: str, folder: Path) -> Path | None:
    return Path(value.replace(MODEL_DIRECTORY, str(folder))).absolute() if value else None
