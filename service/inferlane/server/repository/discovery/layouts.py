"""Recognises the files of a model that was written for LitServe or KServe."""

import codecs
import re
import zipfile
from pathlib import Path
from typing import NamedTuple

from inferlane.core.errors import LoadError
from inferlane.server.repository.config.hosted import HOSTED, KSERVE, LITSERVE
from inferlane_protocol.model_config_pb2 import ModelConfig

WEIGHTS = "model.pt"

_IMPORTS = {
    LITSERVE: re.compile(rb"^[ \t]*(?:import|from) .*\blitserve\b", re.M),
    KSERVE: re.compile(rb"^[ \t]*(?:import|from) .*\b(?:kserve|kfserving)\b", re.M),
}
_STARTS = re.compile(rb"\b(?:LitServer|ModelServer|KFServer)\(")
_DEFINES = re.compile(rb"^class \w+\(.*\b(?:LitAPI|Model|KFModel)\b", re.M)
_RUNS_AT_ONCE = re.compile(rb"^\S.*\b(?:LitServer|ModelServer|KFServer)\(", re.M)
_MAIN = b"__main__"
_USUAL_NAMES = ("server.py", "model.py", "__main__.py", "main.py", "app.py")


class Layout(NamedTuple):
    backend: str
    file: str


def script_layout(file: Path) -> Layout:
    """For a script that is named outright. It may keep its imports in the files beside it."""
    for source in (_read(file), *map(_read, _python_files(file.parent))):
        if b"TritonPythonModel" not in source and (backend := hosted_backend(source)):
            return Layout(backend, file.name)
        if b"TritonPythonModel" in source and source == _read(file):
            break
    raise LoadError(
        f"{file} imports none of litserve, kserve and kfserving. For a Triton model, serve the "
        "model's folder, in which this file is 1/model.py"
    )


def find_layout(folder: Path, config: ModelConfig) -> Layout | None:
    """The backend and file of the hosted model in this folder, or None if it has none."""
    named = config.backend or config.platform
    if named not in ("", *HOSTED) or config.HasField("ensemble_scheduling"):
        return None
    sources = {file.name: _read(file) for file in _python_files(folder)}
    if not named and any(b"TritonPythonModel" in source for source in sources.values()):
        return None
    if (file := config.default_model_filename).endswith(".py"):
        backend = named or hosted_backend(sources.get(file, b""))
        return Layout(backend, file) if backend else None
    if not file and (layout := _find_script(folder, sources, named)):
        return layout
    file = file or WEIGHTS
    # A config with inputs is Triton's, whose pytorch backend takes a state dict with a model.py.
    is_tritons = config.input and (not sources or "model.py" in sources)
    may_be_kserve = named == KSERVE or not (named or is_tritons)
    if may_be_kserve and _is_state_dict(folder / file):
        return Layout(KSERVE, file)
    if named:
        raise LoadError(f"{folder} has no script that imports {named}")
    return None


def is_hosted(folder: Path) -> bool:
    try:
        return find_layout(folder, ModelConfig()) is not None
    except LoadError:  # which its load will report
        return True


def hosted_backend(source: bytes) -> str:
    """The backend whose package this Python source imports, if any."""
    source = source.removeprefix(codecs.BOM_UTF8)
    return next((backend for backend, imports in _IMPORTS.items() if imports.search(source)), "")


def has_triton_model(folder: Path) -> bool:
    return any(b"TritonPythonModel" in _read(file) for file in _python_files(folder))


def _find_script(folder: Path, sources: dict[str, bytes], named: str) -> Layout | None:
    scripts = {
        name: backend
        for name, source in sources.items()
        if (backend := hosted_backend(source)) and named in ("", backend)
    }
    for pattern in (_STARTS, _DEFINES):
        found = [name for name in scripts if pattern.search(sources[name])]
        usual = [name for name in _USUAL_NAMES if name in found]
        if len(found) == 1 or usual:
            name = (usual or found)[0]
            return Layout(
                scripts[name], _entry_point(name, sources) if pattern is _STARTS else name
            )
        if found:
            raise LoadError(
                f"{folder} has several scripts: {', '.join(found)}. Serve one by its path, or name "
                "it as default_model_filename in config.pbtxt"
            )
    return None


def _entry_point(name: str, sources: dict[str, bytes]) -> str:
    """The file that starts the server may only be a helper of the one that is run."""
    imports = re.compile(rb"^[ \t]*(?:import|from) .*\b%s\b" % re.escape(name[:-3].encode()), re.M)
    users = [n for n, source in sources.items() if _MAIN in source and imports.search(source)]
    is_helper = _MAIN not in sources[name] and not _RUNS_AT_ONCE.search(sources[name])
    return users[0] if is_helper and len(users) == 1 else name


def _is_state_dict(file: Path) -> bool:
    """Tells a state dict from TorchScript or an export, by the names in its archive."""
    try:
        with zipfile.ZipFile(file) as archive:
            names = [name.partition("/")[2] for name in archive.namelist()]
        return "data.pkl" in names and "constants.pkl" not in names
    except zipfile.BadZipFile:
        with file.open("rb") as weights:
            return weights.read(1) == b"\x80"  # a pickle, as torch wrote before 1.6
    except OSError:
        return False


def _python_files(folder: Path) -> list[Path]:
    try:
        return sorted(file for file in folder.glob("*.py") if not file.name.startswith("."))
    except OSError:
        return []


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError:
        return b""
