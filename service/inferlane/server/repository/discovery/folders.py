"""Finds model folders and their versions."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from inferlane.core.errors import ConfigError, LoadError, StartupError, printable
from inferlane.server.repository.config.backends import MODEL_FILES, is_ensemble
from inferlane.server.repository.config.file import CONFIG_NAME
from inferlane.server.repository.discovery.checkpoints import checkpoint_layout, is_checkpoint
from inferlane.server.repository.discovery.layouts import Layout, find_layout, is_hosted
from inferlane_protocol.model_config_pb2 import ModelConfig

CLUTTER = (
    *("__pycache__", "__MACOSX", "lost+found"),
    *("@eaDir", "#recycle", "$RECYCLE.BIN", "System Volume Information"),
)
_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")
_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/[^/]+$")  # in the Hub's own cache
_NEARLY_CONFIG = re.compile(r"config\.(pb.*|txt|.*proto.*)|.*\.pbtxt", re.IGNORECASE)


def find_models(paths: Sequence[Path], lone_name: str | None) -> dict[str, list[Path]]:
    """Each model's folders; more than one is a clash. A path may itself be one model's folder."""
    models: dict[str, list[Path]] = {}
    for path in {path.resolve(): path for path in paths}.values():
        try:
            found = _models_in(path, lone_name)
        except OSError as error:
            raise StartupError(
                f"cannot read the model repository {path}: {error.strerror}"
            ) from None
        for name, folder in found:
            models.setdefault(printable(name), []).append(folder)
    return dict(sorted(models.items()))


def has_model(repository: Path, name: str) -> bool:
    """Whether `find_models` would find it. The name may be any text."""
    is_plain = name and "/" not in name and not name.startswith(".") and name not in CLUTTER
    return bool(is_plain) and os.path.isdir(repository / name)


def select_versions(folder: Path, config: ModelConfig) -> list[int]:
    present = sorted(int(sub.name) for sub in _subfolders(folder) if _VERSION.fullmatch(sub.name))
    policy = config.version_policy
    if not present and is_ensemble(config):  # its version folders would be empty anyway
        present = sorted(set(policy.specific.versions)) or [1]
    if not present:
        raise LoadError(
            "at least one version must be available, but there is no version folder; "
            + _layout_advice(folder)
        )
    if policy.HasField("all"):
        return present
    if policy.HasField("specific"):
        chosen = [version for version in present if version in policy.specific.versions]
    else:
        count = policy.latest.num_versions if policy.HasField("latest") else 1
        chosen = present[-count:] if count else []
    if not chosen:
        raise ConfigError(
            f"at least one version must be available, but version_policy takes none of {present}",
            "version_policy",
        )
    return chosen


def flat_layout(folder: Path, config: ModelConfig) -> Layout | None:
    """A hosted model or a checkpoint needs no version folder."""
    if any(_VERSION.fullmatch(sub.name) for sub in _subfolders(folder)):
        return None
    return find_layout(folder, config) or checkpoint_layout(folder, config, is_version=False)


def version_layout(folder: Path, config: ModelConfig) -> Layout | None:
    """None for the backends whose files have fixed names."""
    return find_layout(folder, config) or checkpoint_layout(folder, config, is_version=True)


def has_script(path: Path) -> bool:
    """Whether the model at this path looks like a hosted one."""
    return path.is_file() or any(map(is_hosted, (path, *path.glob("[0-9]*/"))))


def misplaced_config(folder: Path) -> Path | None:
    """A file that was probably meant as the config of a model that has none."""
    if (folder / CONFIG_NAME).exists():
        return None
    candidates = (*sorted(folder.glob("*")), *sorted(folder.glob(f"[0-9]*/{CONFIG_NAME}")))
    return next((path for path in candidates if _NEARLY_CONFIG.fullmatch(path.name)), None)


def _layout_advice(folder: Path) -> str:
    first = folder / "1"
    for name in sorted(MODEL_FILES):
        if (folder / name).exists():
            return f"move {name} into {first}"
    for sub in sorted(_subfolders(folder)):
        if is_checkpoint(sub, is_version=True):
            return f"{sub} is a transformers model, so serve that folder, or rename it to {first}"
        if _is_version_folder(sub):
            return f"a version's name is a number with no leading zero, so rename {sub} to {first}"
        if _is_model(sub):
            return f"{sub} is a model, so the repository to serve may be {folder}"
    return f"put the model's file in {first}"


def _models_in(path: Path, lone_name: str | None) -> list[tuple[str, Path]]:
    if path.is_file() and path.suffix == ".py":
        return [(lone_name or path.stem, path)]
    if path.is_file():
        raise StartupError(
            f"{path} is a file; give a model repository, one model's folder or a Python script"
        )
    folders = _subfolders(path)
    if _is_model(path):
        return [(lone_name or _name_of(path), path)]
    if lone_name:
        raise StartupError(f"--model-name needs one model's folder, but {path} is a repository")
    if not folders and _is_version_folder(path):
        raise StartupError(
            f"{path} holds a model's file, so it looks like a version folder; the layout is "
            "<repository>/<model>/1/model.py, and the path must be <repository> or <model>"
        )
    return [(folder.name, folder) for folder in folders]


def _name_of(folder: Path) -> str:
    # Not resolved, since a link's own name is the one that the operator chose.
    path = os.path.abspath(folder)
    snapshot = _SNAPSHOT.search(path)
    if snapshot and is_checkpoint(folder) and not is_hosted(folder):
        return snapshot[1].rpartition("--")[2]
    return os.path.basename(path)


def _is_model(folder: Path) -> bool:
    folders = _subfolders(folder)
    if _has_version(folder):
        return True
    if is_hosted(folder):  # unless it is a repository, with a script lying in it
        return not any(_has(sub, CONFIG_NAME) or _has(sub, "1") for sub in folders)
    if is_checkpoint(folder):  # whose subfolders are stages, exports and earlier checkpoints
        return not any(
            _has(sub, CONFIG_NAME) or _has_version(sub) or is_hosted(sub) for sub in folders
        )
    # A config that lies beside models does not make their repository a model.
    return _has(folder, CONFIG_NAME) and not any(
        _has(sub, CONFIG_NAME) for sub in folders if not _VERSION.fullmatch(sub.name)
    )


def _has_version(folder: Path) -> bool:
    versions = (sub for sub in folder.glob("[0-9]*/") if _VERSION.fullmatch(sub.name))
    return any(_is_version_folder(sub) or is_hosted(sub) for sub in versions)


def _is_version_folder(folder: Path) -> bool:
    has_model = any(_has(folder, name) for name in MODEL_FILES) or (
        is_checkpoint(folder) and not _has_version(folder)
    )
    return has_model and not _has(folder, CONFIG_NAME)


def _has(folder: Path, name: str) -> bool:
    """False for a folder that cannot be read, which then fails only its own model."""
    return os.path.exists(folder / name)


def _subfolders(folder: Path) -> list[Path]:
    return [
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(".") and entry.name not in CLUTTER and entry.is_dir()
    ]
