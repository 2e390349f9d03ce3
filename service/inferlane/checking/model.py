"""Checks one model from its files alone."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from inferlane.checking import code
from inferlane.checking.findings import Finding, Severity, from_text
from inferlane.checking.remainder import Remainder
from inferlane.checking.syntax import Slip, mend
from inferlane.core.errors import ConfigError, LoadError
from inferlane.core.hosting import HOSTED
from inferlane.core.spec import PYTHON, ModelSpec
from inferlane.repository.backends import ENSEMBLE, is_ensemble
from inferlane.repository.config_file import CONFIG_NAME, ConfigFile
from inferlane.repository.discovery import misplaced_config
from inferlane.repository.plans import check_hosted
from inferlane.repository.settings import check_settings, unknown_settings
from inferlane.repository.source import LoadOptions, assemble
from inferlane.repository.specs import full_spec, placement_spec
from inferlane.repository.support import check_backend_support
from inferlane.repository.warmups import build_warmups
from inferlane_protocol.model_config_pb2 import ModelConfig

# What an ensemble's wiring depends on.
_SIGNATURE = (
    "input",
    "output",
    "max_batch_size",
    "model_transaction_policy",
    "ensemble_scheduling",
)


class CheckedModel:
    """`check` fills in what it could learn, which is less the more is wrong."""

    def __init__(self, name: str, path: Path, options: LoadOptions) -> None:
        self.name = name
        self.path = path
        self.findings: list[Finding] = []
        self.config: ModelConfig | None = None  # without its mistakes
        self.versions: list[str] = []
        self.spec: ModelSpec | None = None  # of the newest version, if its signature is whole
        self.source_code = ""
        self.is_completed = False  # its file may add to its config when it loads
        self._options = options
        self._folder = path.parent if path.is_file() else path
        self._written = self._mended = ConfigFile(self._folder / CONFIG_NAME, "")
        self._remainder = Remainder(ModelConfig(), [])

    @property
    def is_sound(self) -> bool:
        return not any(finding.severity is Severity.ERROR for finding in self.findings)

    def check(self) -> None:
        try:
            config = self._parse()
        except LoadError as unreadable:
            self.report(Severity.ERROR, unreadable)
            return
        self.config = config
        if not self._options.hardware.gpus:
            self.remark(Severity.WARNING, _needing_gpus(config))
        remainder = self._remainder
        if placement := remainder.attempt(self._place):
            self.findings += code.check_files(self.name, placement)
        for error in remainder.errors:
            self.report(Severity.ERROR, error)
        reported = len(remainder.errors)
        spec = remainder.attempt(lambda config: self._describe(config, placement))
        for error in remainder.errors[reported:]:
            if self.is_completed and "needs a data_type" in str(error):
                continue
            needs_size = "max_batch_size" in str(error) and not config.max_batch_size
            if not (self.is_completed and needs_size):
                self.report(Severity.ERROR, error)
        if placement and not any(field[0] in _SIGNATURE for field in remainder.missing):
            self.spec = spec

    def report(self, severity: Severity, error: LoadError) -> None:
        if isinstance(error, ConfigError):
            finding = self._at(severity, self._mended.line_of(error.path), str(error))
        else:
            finding = from_text(self.name, severity, str(error), self.path)
        if finding[:5] not in (known[:5] for known in self.findings):
            self.findings.append(finding)

    def remark(self, severity: Severity, remarks: Iterable[ConfigError]) -> None:
        """Like `report`, for what was found in `config`."""
        for remark in map(self._remainder.as_written, remarks):
            if not self._remainder.is_echo(remark):
                self.report(severity, remark)

    def _parse(self) -> ModelConfig:
        if self.path == self._folder and (stray := misplaced_config(self._folder)):
            problem = f"this is not read; a config must be at {self._folder / CONFIG_NAME}"
            self.findings.append(Finding(self.name, Severity.WARNING, str(stray), None, problem))
        self._written = self._mended = ConfigFile.read(self._folder, self._options.config_name)
        slips: list[Slip] = []
        try:
            config = self._written.parse()
        except LoadError:
            with contextlib.suppress(RecursionError):
                self._mended, slips = mend(self._written)
            self.findings += [self._at(Severity.ERROR, slip.line, slip.problem) for slip in slips]
            config = self._mended.parse()
        self._remainder = Remainder(config, [slip.field for slip in slips])
        return config

    def _place(self, config: ModelConfig) -> ModelSpec:
        source = assemble(self.name, self.path, self._mended, config, self._options)
        warnings = [*check_backend_support(config), *unknown_settings(config)]
        if config.backend in HOSTED:
            check_hosted(config)
        *_, newest = placements = [
            placement_spec(config, source.folder, version, flat=source.is_flat)
            for version in source.versions
        ]
        if newest.environment and not newest.environment.exists():
            problem = f"the environment {newest.environment} does not exist"
            raise ConfigError(problem, "parameters", "EXECUTION_ENV_PATH")
        self.remark(Severity.WARNING, warnings)
        self.versions = [placement.version for placement in placements]
        self.source_code = code.read(newest.file)
        self.is_completed = not is_ensemble(config) and (
            config.backend != PYTHON or "auto_complete_config" in self.source_code
        )
        return newest

    def _describe(self, config: ModelConfig, placement: ModelSpec | None) -> ModelSpec:
        if placement:
            assemble(self.name, self.path, self._mended, config, self._options)
        else:  # its files are at fault, which need not hide the mistakes in its config
            config.platform = ENSEMBLE if is_ensemble(config) else config.platform
            placement = ModelSpec(self.name, "", config.platform, folder=self._folder)
        spec = full_spec(config, placement)
        warnings = check_settings(config, spec)
        if not self.is_completed and not spec.steps:
            build_warmups(config, spec)
            if spec.backend == PYTHON and not (
                spec.outputs or spec.inputs or self._remainder.missing
            ):
                warnings.append(ConfigError("no input or output is declared"))
        self.remark(Severity.WARNING, warnings)
        self.config = config
        return spec

    def _at(self, severity: Severity, line: int | None, problem: str) -> Finding:
        quoted = self._written.text.split("\n")[line - 1].strip()[:200] if line else ""
        file = self._written.path if self._written.path.exists() else self.path
        return Finding(self.name, severity, str(file), line, problem, quoted)


def _needing_gpus(config: ModelConfig) -> Iterable[ConfigError]:
    """No error, since a repository is often checked on another machine than serves it."""
    problem = "this machine has no GPU; to serve the model here, give --cpu-fallback"
    for index, group in enumerate(config.instance_group):
        if group.kind == group.KIND_GPU:
            yield ConfigError(problem, "instance_group", index, "kind")
