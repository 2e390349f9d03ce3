"""Finds model folders and their versions."""

import re
from collections.abc import Sequence
from pathlib import Path

from inferlane.core.errors import ConfigError, LoadError, StartupError
from inferlane.repository.backends import MODEL_FILES, is_ensemble
from inferlane.repository.config_file import CONFIG_NAME
from inferlane_protocol.model_config_pb2 import ModelConfig

_CLUTTER = ("__pycache__", "__MACOSX", "lost+found")
_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")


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
            models.setdefault(name, []).append(folder)
    return dict(sorted(models.items()))


def select_versions(folder: Path, config: ModelConfig) -> list[int]:
    present = sorted(int(sub.name) for sub in _subfolders(folder) if _VERSION.fullmatch(sub.name))
    policy = config.version_policy
    if not present and is_ensemble(config):  # its version folders would be empty anyway
        present = sorted(set(policy.specific.versions)) or [1]
    if not present:
        stray = next((name for name in sorted(MODEL_FILES) if (folder / name).exists()), None)
        advice = f"move {stray} into" if stray else "put the model's file in"
        raise LoadError(
            "at least one version must be available, but there is no version folder; "
            f"{advice} {folder / '1'}"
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


def _models_in(path: Path, lone_name: str | None) -> list[tuple[str, Path]]:
    if path.is_file():
        raise StartupError(f"{path} is a file; give a model repository or one model's folder")
    folders = _subfolders(path)
    versions = [sub for sub in folders if _VERSION.fullmatch(sub.name)]
    if (path / CONFIG_NAME).exists() or any(map(_is_version_folder, versions)):
        return [(lone_name or path.resolve().name, path)]
    if lone_name:
        raise StartupError(f"--model-name needs one model's folder, but {path} is a repository")
    if not folders and _is_version_folder(path):
        raise StartupError(
            f"{path} holds a model's file, so it looks like a version folder; the layout is "
            "<repository>/<model>/1/model.py, and the path must be <repository> or <model>"
        )
    return [(folder.name, folder) for folder in folders]


def _is_version_folder(folder: Path) -> bool:
    has_file = any((folder / name).exists() for name in MODEL_FILES)
    return has_file and not (folder / CONFIG_NAME).exists()


def _subfolders(folder: Path) -> list[Path]:
    return [
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(".") and entry.name not in _CLUTTER and entry.is_dir()
    ]
