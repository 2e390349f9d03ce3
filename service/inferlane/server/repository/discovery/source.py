"""A model as it is stored: its folder, and its config with the defaults filled in."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from inferlane.core.errors import ConfigError, LoadError
from inferlane.core.spec import (
    DEFAULT_BACKEND_DIRECTORY,
    DEFAULT_MAX_BATCH_SIZE,
    TRANSFORMERS,
    ModelSpec,
    Timeouts,
)
from inferlane.server.model_log import log_for_model
from inferlane.server.repository.config import text_models
from inferlane.server.repository.config.backends import backend_script
from inferlane.server.repository.config.defaults import Hardware, fill_defaults
from inferlane.server.repository.config.file import CONFIG_NAME, ConfigFile
from inferlane.server.repository.config.hosted import CLASS_NAME, SCRIPT_ARGUMENTS
from inferlane.server.repository.config.settings import unknown_settings
from inferlane.server.repository.config.specs import placement_spec
from inferlane.server.repository.config.support import check_backend_support, check_support
from inferlane.server.repository.config.version_weights import read_weights
from inferlane.server.repository.discovery.folders import (
    flat_layout,
    misplaced_config,
    select_versions,
    version_layout,
)
from inferlane.server.repository.discovery.layouts import script_layout
from inferlane.server.repository.discovery.overrides import Override
from inferlane.server.scheduling.cache import DEFAULT_CACHE_BYTES
from inferlane_protocol.model_config_pb2 import ModelConfig


@dataclass(frozen=True)
class LoadOptions:
    hardware: Hardware
    strict_outputs: bool = False
    auto_complete: bool = True
    renamed: bool = False  # the operator names the model, whatever its config says
    config_name: str = ""  # of a file in `configs/` that is read in place of `config.pbtxt`
    cache_bytes: int = DEFAULT_CACHE_BYTES
    stall_seconds: float = 60.0
    class_name: str = ""  # this and the next are for hosted models whose config has none
    script_args: str = ""
    timeouts: Timeouts = Timeouts()  # noqa: RUF009 (it is immutable)
    transformers_settings: Mapping[str, str] = field(default_factory=dict)  # a config's own win
    hub_paths: tuple[Path, ...] = ()  # the downloads from hf:// URLs
    backend_directory: Path = DEFAULT_BACKEND_DIRECTORY
    default_max_batch_size: int = DEFAULT_MAX_BATCH_SIZE


@dataclass(frozen=True)
class Source:
    folder: Path
    file: ConfigFile
    config: ModelConfig
    versions: list[int]
    override: Override | None  # which owns the folder, if it uploaded one
    is_flat: bool = False  # its files are in the folder itself, and not in a version's
    is_script: bool = False  # and the rest of the folder may be anything
    names_instances: bool = True
    weights: Mapping[str, float] = field(default_factory=dict)  # by version
    backend_script: Path | None = None
    default_max_batch_size: int = DEFAULT_MAX_BATCH_SIZE

    def placement(self, version: int) -> ModelSpec:
        """Raises LoadError."""
        folder = self.folder if self.is_flat else self.folder / str(version)
        file = self.backend_script or (folder / self.config.default_model_filename).absolute()
        spec = placement_spec(self.config, self.folder, version, file)
        return replace(spec, default_max_batch_size=self.default_max_batch_size)

    @property
    def members(self) -> list[str]:
        return list(dict.fromkeys(s.model_name for s in self.config.ensemble_scheduling.step))

    def warn(self, warnings: Iterable[ConfigError]) -> None:
        for warning in warnings:
            log_for_model(self.config.name, logging.WARNING, self.file.locate(warning).summary)


@contextlib.contextmanager
def pointing_at(file: ConfigFile) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise file.locate(error) from None
    except OSError as error:
        raise LoadError(f"cannot read {error.filename}: {error.strerror}") from None


def read_source(name: str, path: Path, options: LoadOptions, override: Override | None) -> Source:
    folder = path.parent if path.is_file() else path
    if override:
        file = ConfigFile(Path("the config override"), "")
        config = override.checked_config(folder, options.config_name)
    else:
        if path == folder and (stray := misplaced_config(folder)):
            warning = f"{stray} is not read; a config must be at {folder / CONFIG_NAME}"
            log_for_model(name, logging.WARNING, warning)
        file = ConfigFile.read(folder, options.config_name)
        config = file.parse()
    wants_gpu = any(group.kind == group.KIND_GPU for group in config.instance_group)
    with pointing_at(file):
        source = replace(assemble(name, path, file, config, options), override=override)
        source.warn([*check_backend_support(config), *unknown_settings(config)])
    if wants_gpu and not options.hardware.gpus:
        log_for_model(name, logging.WARNING, "there is no GPU, so KIND_GPU runs on the CPU")
    return source


def assemble(
    name: str, path: Path, file: ConfigFile, config: ModelConfig, options: LoadOptions
) -> Source:
    """Fills in the config of the folder or script at `path`. Its errors name no line yet."""
    script = path if path.is_file() else None
    folder = path.parent if script else path
    check_support(config)
    layout = script_layout(script) if script else flat_layout(folder, config)
    versions = [1] if layout else select_versions(folder, config)
    placed = bool(config.instance_group)
    source = Source(folder, file, config, versions, None, bool(layout), bool(script), placed)
    if layout := layout or version_layout(folder / str(versions[-1]), config):
        config.backend, config.default_model_filename = layout
    if config.backend == TRANSFORMERS:
        if any(map(folder.is_relative_to, options.hub_paths)):
            text_models.refuse_remote_code(config, options.transformers_settings)
        text_models.fill_settings(config, options.transformers_settings)
    elif layout:
        for key, value in (CLASS_NAME, options.class_name), (SCRIPT_ARGUMENTS, options.script_args):
            if value and key not in config.parameters:
                config.parameters[key].string_value = value
    if options.renamed:
        config.name = name
    backends = options.backend_directory
    fill_defaults(config, name, folder / str(versions[-1]), options.hardware, backends)
    return replace(
        source,
        weights=read_weights(config, versions),
        backend_script=backend_script(config, backends),
        default_max_batch_size=options.default_max_batch_size,
    )
