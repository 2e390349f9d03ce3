"""What a load request may bring in place of the repository's: a config, and the model's files."""

import asyncio
import contextlib
import functools
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from google.protobuf import json_format

from inferlane.core.errors import Code, InferenceError, LoadError, invalid
from inferlane.repository import files as config_files
from inferlane.repository.config_file import ConfigFile
from inferlane_protocol.model_config_pb2 import ModelConfig

FILE_PREFIX = "file:"

_SWEEPER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("sweeper.py")))


def check_name(name: str) -> None:
    """Raises InferenceError unless the name could be that of a folder in a repository."""
    if not name or name.startswith(".") or re.search(r"[/\\\0-\x1f]", name) or len(name) > 255:
        raise invalid(f"a model's name is that of a folder, with no path in it, got {name[:300]!r}")


class Override:
    """Constructing it raises InferenceError. Uploaded files last until the last `release`."""

    def __init__(self, name: str, config_json: str, files: Mapping[str, bytes]) -> None:
        if not config_json:
            raise invalid(f"failed to load '{name}', its files need the parameter 'config' too")
        try:
            fields = json.loads(config_json.removeprefix("\ufeff"))
            if not isinstance(fields, dict):
                raise ValueError("expected an object")
            self._config = json_format.ParseDict(fields, ModelConfig())
        except (json_format.ParseError, RecursionError, TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise invalid(
                f"failed to load '{name}', 'config' is not a config in JSON: {cause}"
            ) from None
        self.folder: Path | None = None
        self._holders = 1  # the load that brought it
        if files:
            try:
                root = tempfile.mkdtemp(prefix=_swept().prefix)
            except OSError as error:
                message = f"cannot store the files of '{name}': {error.strerror}; set TMPDIR"
                raise InferenceError(Code.UNAVAILABLE, message) from None
            # Also runs by itself, if the load is given up before it begins.
            self._remove = weakref.finalize(self, shutil.rmtree, root, ignore_errors=True)
            self.folder = Path(root, name)
            try:
                for key, content in files.items():
                    _store(self.folder, key, content)
            except InferenceError:
                self._remove()
                raise

    def retain(self) -> None:
        self._holders += 1

    async def release(self) -> None:
        self._holders -= 1
        if self.folder and not self._holders:
            await asyncio.to_thread(self._remove)

    def checked_config(self, folder: Path, variant: str) -> ModelConfig:
        """Raises LoadError if it names a file outside the folder that the operator did not."""
        trusted: set[tuple[str, str]] = set()
        if self.folder is None:
            with contextlib.suppress(LoadError):
                trusted = set(_paths(ConfigFile.read(folder, variant).parse()))
        for field, path in set(_paths(self._config)) - trusted:
            inner = path
            if field == config_files.ENVIRONMENT:
                head, _, inner = path.partition("/")
                inner = inner if head == config_files.MODEL_DIRECTORY else "/"
            if not _stays_inside(inner) or config_files.MODEL_DIRECTORY in inner:
                raise LoadError(
                    f"{field} in the config override must be inside the model's folder, "
                    f"got {path[:300]!r}"
                )
        config = ModelConfig()
        config.CopyFrom(self._config)
        return config


class _Swept(NamedTuple):
    prefix: str
    sweeper: "subprocess.Popen[bytes]"


@functools.cache
def _swept() -> _Swept:
    """Temporary folders whose names start so are removed when this process ends, however."""
    prefix = f"inferlane-upload-{secrets.token_hex(8)}-"
    command = (*_SWEEPER, os.path.join(tempfile.gettempdir(), prefix))
    return _Swept(prefix, subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))


def _store(folder: Path, key: str, content: bytes) -> None:
    relative = key.removeprefix(FILE_PREFIX)
    if relative == key or not os.path.basename(relative) or not _stays_inside(relative):
        raise invalid(
            f"a file's parameter is named like '{FILE_PREFIX}1/model.py', with a path inside the "
            f"model's folder, got {key[:300]!r}"
        )
    try:
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        (folder / relative).write_bytes(content)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise invalid(f"cannot store {key[:300]!r}: {cause}") from None


def _stays_inside(path: str) -> bool:
    return not path.startswith("/") and ".." not in path.split("/") and "\0" not in path


def _paths(config: ModelConfig) -> Iterator[tuple[str, str]]:
    """Every file that the server itself would open because of this config."""
    yield "default_model_filename", config.default_model_filename
    for output in config.output:
        yield "label_filename", output.label_filename
    for sample in config.model_warmup:
        for tensor in sample.inputs.values():
            yield "input_data_file", tensor.input_data_file
    for state in config.sequence_batching.state:
        for initial in state.initial_state:
            yield "data_file", initial.data_file
    key = config_files.ENVIRONMENT
    if key in config.parameters and (path := config.parameters[key].string_value.strip()):
        yield key, path
