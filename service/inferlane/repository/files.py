"""Reads the files that a config names beside the model: labels, initial state, an environment."""

from pathlib import Path

from inferlane.core.errors import ConfigError

MODEL_DIRECTORY = "$$TRITON_MODEL_DIRECTORY"
ENVIRONMENT = "EXECUTION_ENV_PATH"


def read(path: Path, *where: str | int) -> bytes:
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(f"cannot read {path}: {cause}", *where) from None


def labels(path: Path, *where: str | int) -> tuple[str, ...]:
    text = read(path, *where).decode("utf-8-sig", "replace")
    # Not `splitlines`, which would also split inside a label.
    return tuple(line.removesuffix("\r") for line in text.removesuffix("\n").split("\n"))


def environment(value: str, folder: Path) -> Path | None:
    return Path(value.replace(MODEL_DIRECTORY, str(folder))).absolute() if value else None
