"""The backends that inferlane runs, and how a model is matched to one."""

import importlib.metadata
import os
from pathlib import Path
from typing import NamedTuple

from inferlane.core.errors import ConfigError, LoadError, suggestion
from inferlane.core.forests import FILES as FOREST_FILES
from inferlane.core.spec import FOREST, ONNX, PYTHON, PYTORCH, TENSORFLOW, TRANSFORMERS
from inferlane.server.repository.config.hosted import HOSTED
from inferlane.server.repository.config.settings import text
from inferlane_protocol.model_config_pb2 import ModelConfig

ENSEMBLE = "ensemble"


class Backend(NamedTuple):
    name: str
    platforms: tuple[str, ...]
    files: tuple[str, ...]  # the first is the default


_BACKENDS = (
    Backend(ONNX, ("onnxruntime_onnx",), ("model.onnx",)),
    Backend(PYTORCH, ("pytorch_libtorch", "torch_aoti"), ("model.pt", "model.pt2", "model.py")),
    Backend(PYTHON, (), ("model.py",)),
    Backend(
        TENSORFLOW,
        ("tensorflow_savedmodel", "tensorflow_graphdef"),
        ("model.savedmodel", "model.graphdef"),
    ),
    Backend(FOREST, (), tuple(FOREST_FILES.values())),
    *(Backend(name, (), ()) for name in (TRANSFORMERS, *HOSTED)),  # discovery finds their files
)
_NAMES = tuple(backend.name for backend in _BACKENDS)
# So that a model with no config can still be refused by name.
_OTHER_FILES = {
    "model.plan": "tensorrt",
    "model.xml": "openvino",
    "model.dali": "dali",
}
MODEL_FILES = frozenset(_OTHER_FILES).union(*(backend.files for backend in _BACKENDS))


def is_ensemble(config: ModelConfig) -> bool:
    return ENSEMBLE in (config.platform, config.backend) or config.HasField("ensemble_scheduling")


def runtime_of(config: ModelConfig) -> str:
    """The built-in backend that runs a config whose defaults are filled."""
    is_script = config.backend and not (config.backend in _NAMES or is_ensemble(config))
    return PYTHON if is_script else config.backend


def backend_script(config: ModelConfig, directory: Path) -> Path | None:
    """The `model.py` that runs the model, if its backend is such a script."""
    name = config.backend
    if runtime_of(config) == name or "/" in name or name.startswith("."):
        return None
    script = (directory / name / "model.py").absolute()
    return script if os.path.isfile(script) else None


def choose_backend(config: ModelConfig, version_folder: Path, directory: Path) -> Backend:
    """`directory` has the backend scripts."""
    field = "backend" if config.backend else "platform"
    wanted = config.backend or config.platform or _guess(config, version_folder)
    for backend in _BACKENDS:
        if wanted == backend.name or wanted in backend.platforms:
            return backend
    if backend_script(config, directory):
        return Backend(wanted, (), ())
    problem = f"{field if getattr(config, field) else 'backend'} '{wanted}' is not supported"
    if wanted in ("tensorrt", "tensorrt_plan"):
        raise ConfigError(
            f"{problem}; serve the ONNX file that the plan was built from, with the backend "
            f"{ONNX}, and name tensorrt under optimization.execution_accelerators",
            field,
        )
    if config.backend:
        problem += f", and there is no script {directory / wanted}/model.py (--backend-directory)"
    known = [*_NAMES, *(script.parent.name for script in directory.glob("*/model.py"))]
    raise ConfigError(
        f"{problem}; inferlane runs {', '.join(_NAMES)} and {ENSEMBLE}{suggestion(wanted, known)}",
        field,
    )


def default_file(backend: Backend, config: ModelConfig, version_folder: Path) -> str:
    """Empty for a backend script, which finds the model's files by itself."""
    files = backend.files
    if config.platform == "torch_aoti":
        present = (name for name in ("model.pt2", *files) if (version_folder / name).exists())
        return next(present, files[0])
    if backend.name == TENSORFLOW and config.platform in backend.platforms:
        return files[backend.platforms.index(config.platform)]
    if backend.name == FOREST and (kind := forest_type(config)):
        return FOREST_FILES[kind]
    return next((name for name in files if (version_folder / name).exists()), "".join(files[:1]))


def default_platform(backend: Backend, file: Path) -> str:
    if backend.name == TENSORFLOW and file.is_file():  # a SavedModel is a folder
        return "tensorflow_graphdef"
    return next(iter(backend.platforms), "")


def forest_type(config: ModelConfig) -> str:
    """The parameter `model_type`, or "" if it is not set. Raises ConfigError."""
    kind = text(config, "model_type").lower()
    if kind and kind not in FOREST_FILES:
        problem = f"model_type must be one of {', '.join(FOREST_FILES)}, got '{kind}'"
        raise ConfigError(problem + suggestion(kind, FOREST_FILES), "parameters", "model_type")
    return kind


def can_use_gpu(backend: str) -> bool:
    """Whether the backend's packages are GPU builds, found out without importing them."""
    if backend in (PYTHON, FOREST, *HOSTED):
        return backend != FOREST
    try:
        if backend == TENSORFLOW:
            return bool(importlib.metadata.version("tensorflow"))  # and not tensorflow-cpu
        if backend == ONNX:
            importlib.metadata.version("onnxruntime-gpu")
        return not importlib.metadata.version("torch").endswith("+cpu")
    except importlib.metadata.PackageNotFoundError:
        return False


def _guess(config: ModelConfig, version_folder: Path) -> str:
    known = {name: backend.name for backend in _BACKENDS for name in backend.files} | _OTHER_FILES
    del known["model.txt"]  # it may be anything, and a forest needs a config anyway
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
        f"{' or '.join(sorted(name for name in known if known[name] in _NAMES))}, "
        "nor a transformers model's config.json and weights, and the config names none"
    )
