"""A model as it is stored: its folder, and its config with the defaults filled in."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from inferlane.core.errors import ConfigError, LoadError
from inferlane.pool.output import log_for_model
from inferlane.repository.config_file import CONFIG_NAME, ConfigFile
from inferlane.repository.defaults import Hardware, fill_defaults
from inferlane.repository.discovery import flat_layout, misplaced_config, select_versions
from inferlane.repository.layouts import find_layout, script_layout
from inferlane.repository.overrides import Override
from inferlane.repository.settings import unknown_settings
from inferlane.repository.support import check_backend_support, check_support
from inferlane.scheduling.cache import DEFAULT_CACHE_BYTES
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
    hosted_parameters: tuple[tuple[str, str], ...] = ()  # for hosted models that lack them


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


def read_source(name: str, folder: Path, options: LoadOptions, override: Override | None) -> Source:
    script = folder if folder.is_file() else None
    folder = script.parent if script else folder
    if override:
        file = ConfigFile(Path("the config override"), "")
        config = override.checked_config(folder, options.config_name)
    else:
        if not script and (stray := misplaced_config(folder)):
            warning = f"{stray} is not read; a config must be at {folder / CONFIG_NAME}"
            log_for_model(name, logging.WARNING, warning)
        file = ConfigFile.read(folder, options.config_name)
        config = file.parse()
    wants_gpu = any(group.kind == group.KIND_GPU for group in config.instance_group)
    with pointing_at(file):
        source = replace(assemble(name, script or folder, file, config, options), override=override)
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
    if layout := layout or find_layout(folder / str(versions[-1]), config):
        config.backend, config.default_model_filename = layout
        for key, value in options.hosted_parameters:
            if value and key not in config.parameters:
                config.parameters[key].string_value = value
    if options.renamed:
        config.name = name
    fill_defaults(config, name, folder / str(versions[-1]), options.hardware)
    return source
