"""The backends that inferlane runs, and how a model is matched to one."""

import importlib.metadata
from pathlib import Path
from typing import NamedTuple

from inferlane.core.errors import ConfigError, LoadError, suggestion
from inferlane.core.hosting import HOSTED
from inferlane.core.spec import PYTHON
from inferlane_protocol.model_config_pb2 import ModelConfig

ENSEMBLE = "ensemble"
ONNX = "onnxruntime"
PYTORCH = "pytorch"


class Backend(NamedTuple):
    name: str
    platforms: tuple[str, ...]
    files: tuple[str, ...]  # the first is the default


_BACKENDS = (
    Backend(ONNX, ("onnxruntime_onnx",), ("model.onnx",)),
    Backend(PYTORCH, ("pytorch_libtorch", "torch_aoti"), ("model.pt", "model.pt2", "model.py")),
    Backend(PYTHON, (), ("model.py",)),
    *(Backend(name, (), ()) for name in HOSTED),  # `layouts` finds their files
)
# So that a model with no config can still be refused by name.
_OTHER_FILES = {
    "model.plan": "tensorrt",
    "model.savedmodel": "tensorflow",
    "model.graphdef": "tensorflow",
    "model.xml": "openvino",
    "model.dali": "dali",
}
MODEL_FILES = frozenset(_OTHER_FILES).union(*(backend.files for backend in _BACKENDS))


def is_ensemble(config: ModelConfig) -> bool:
    return ENSEMBLE in (config.platform, config.backend) or config.HasField("ensemble_scheduling")


def choose_backend(config: ModelConfig, version_folder: Path) -> Backend:
    supported = [backend.name for backend in _BACKENDS]
    field = "backend" if config.backend else "platform"
    wanted = config.backend or config.platform or _guess(config, version_folder)
    for backend in _BACKENDS:
        if wanted == backend.name or wanted in backend.platforms:
            return backend
    raise ConfigError(
        f"{field if getattr(config, field) else 'backend'} '{wanted}' is not supported; inferlane "
        f"runs {', '.join(supported)} and {ENSEMBLE}{suggestion(wanted, supported)}",
        field,
    )


def default_file(backend: Backend, version_folder: Path) -> str:
    present = (name for name in backend.files if (version_folder / name).exists())
    return next(present, backend.files[0])


def can_use_gpu(backend: str) -> bool:
    """Whether the backend's packages are GPU builds, found out without importing them."""
    if backend in (PYTHON, *HOSTED):
        return True
    try:
        if backend == ONNX:
            importlib.metadata.version("onnxruntime-gpu")
        return not importlib.metadata.version("torch").endswith("+cpu")
    except importlib.metadata.PackageNotFoundError:
        return False


def _guess(config: ModelConfig, version_folder: Path) -> str:
    known = {name: backend.name for backend in _BACKENDS for name in backend.files} | _OTHER_FILES
    if config.default_model_filename:
        if backend := known.get("model" + Path(config.default_model_filename).suffix):
            return backend
    else:
        source = version_folder / "model.py"
        if source.is_file() and b"TritonPythonModel" in source.read_bytes():
            return PYTHON  # any weights beside it are its own to load
        for name in sorted(known, key=lambda name: name == "model.py"):
            if (version_folder / name).exists():
                return known[name]
    raise LoadError(
        f"cannot tell which backend to use: {version_folder} has no "
        f"{' or '.join(sorted({name for backend in _BACKENDS for name in backend.files}))}, "
        "and the config names none"
    )
