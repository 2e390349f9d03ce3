"""What a load request may bring in place of the repository's: a config, and the model's files."""

import asyncio
import contextlib
import copy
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

from google.protobuf import json_format

from inferlane.core.errors import Code, InferenceError, LoadError, invalid
from inferlane.server.repository.config import files as config_files
from inferlane.server.repository.config import settings
from inferlane.server.repository.config.file import ConfigFile
from inferlane_protocol.model_config_pb2 import ModelConfig

FILE_PREFIX = "file:"

_SWEEPER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("sweeper.py")))


def check_name(name: str) -> None:
    """Raises InferenceError unless the name could be that of a folder in a repository."""
    if not name or name.startswith(".") or re.search(r"[/\\\0-\x1f]", name) or len(name) > 255:
        raise invalid(f"a model's name is that of a folder, with no path in it, got {name[:300]!r}")


class Override:
    """The constructor raises InferenceError. Uploaded files last until the last `release`."""

    def __init__(self, name: str, config_json: str, files: Mapping[str, bytes]) -> None:
        if not config_json:
            raise invalid(f"failed to load '{name}', its files need the parameter 'config' too")
        try:
            fields = json.loads(config_json.removeprefix("\ufeff"))
            if not isinstance(fields, dict):
                raise ValueError("expected an object")
            self._config = json_format.ParseDict(fields, ModelConfig())
        except Exception as error:  # for odd values protobuf raises many kinds, even SystemError
            cause = str(error).partition("\n")[0]
            raise invalid(
                f"failed to load '{name}', 'config' is not a config in JSON: {cause}"
            ) from None
        self.digest = hash((config_json, *sorted(files.items())))
        self.folder: Path | None = None
        self._holders = 1  # the load that brought it
        if files:
            try:
                prefix, _ = _start_sweeper()
                root = tempfile.mkdtemp(prefix=prefix)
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
        """Raises LoadError if it names a file outside the folder, unless the stored config does."""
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
        return copy.deepcopy(self._config)


@functools.cache
def _start_sweeper() -> tuple[str, "subprocess.Popen[bytes]"]:
    """A prefix for temporary folders, and the process that removes them when this one ends."""
    prefix = f"inferlane-upload-{secrets.token_hex(8)}-"
    command = (*_SWEEPER, os.path.join(tempfile.gettempdir(), prefix))
    return prefix, subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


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
        raise invalid(f"cannot store {key[:300]!r}: {getattr(error, 'strerror', error)}") from None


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
    if path := settings.text(config, config_files.ENVIRONMENT):
        yield config_files.ENVIRONMENT, path
