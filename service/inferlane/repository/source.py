"""A model as it is stored: its folder, and its config with the defaults filled in."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from inferlane.core.errors import ConfigError, LoadError
from inferlane.pool.output import log_for_model
from inferlane.repository.config_file import CONFIG_NAME, ConfigFile
from inferlane.repository.defaults import Hardware, fill_defaults
from inferlane.repository.discovery import misplaced_config, select_versions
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


@dataclass(frozen=True)
class Source:
    folder: Path
    file: ConfigFile
    config: ModelConfig
    versions: list[int]
    override: Override | None  # which owns the folder, if it uploaded one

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
    if override:
        file = ConfigFile(Path("the config override"), "")
        config = override.checked_config(folder, options.config_name)
    else:
        if stray := misplaced_config(folder):
            warning = f"{stray} is not read; a config must be at {folder / CONFIG_NAME}"
            log_for_model(name, logging.WARNING, warning)
        file = ConfigFile.read(folder, options.config_name)
        config = file.parse()
    with pointing_at(file):
        check_support(config)
        source = Source(folder, file, config, select_versions(folder, config), override)
        if options.renamed:
            config.name = name
        wants_gpu = any(group.kind == group.KIND_GPU for group in config.instance_group)
        fill_defaults(config, name, folder / str(source.versions[-1]), options.hardware)
        source.warn([*check_backend_support(config), *unknown_settings(config)])
    if wants_gpu and not options.hardware.gpus:
        log_for_model(name, logging.WARNING, "there is no GPU, so KIND_GPU runs on the CPU")
    return source
