"""Checks one model from its files alone."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from inferlane.cli.checking import code
from inferlane.cli.checking.findings import Finding, Severity, from_text
from inferlane.cli.checking.pruning import PrunedConfig
from inferlane.cli.checking.syntax import SyntaxMistake, drop_bad_fields
from inferlane.core.errors import ConfigError, LoadError
from inferlane.core.spec import ONNX, PYTHON, PYTORCH, ModelSpec
from inferlane.server.repository.config.backends import ENSEMBLE, is_ensemble
from inferlane.server.repository.config.file import CONFIG_NAME, ConfigFile
from inferlane.server.repository.config.hosted import HOSTED
from inferlane.server.repository.config.settings import check_settings, unknown_settings
from inferlane.server.repository.config.specs import full_spec
from inferlane.server.repository.config.support import check_backend_support
from inferlane.server.repository.config.warmups import build_warmups
from inferlane.server.repository.discovery.folders import misplaced_config
from inferlane.server.repository.discovery.signatures import check_hosted
from inferlane.server.repository.discovery.source import LoadOptions, assemble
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
    """One model's findings. `check` fills in the other fields as far as its errors allow."""

    def __init__(self, name: str, path: Path, options: LoadOptions) -> None:
        self.name = name
        self.path = path
        self.findings: list[Finding] = []
        self.config: ModelConfig | None = None  # without its mistakes
        self.versions: list[str] = []
        self.spec: ModelSpec | None = None  # of the newest version, if its tensors have no errors
        self.source_code = ""
        self.auto_completes = False  # its file may add to its config when it loads
        self._options = options
        self._folder = path.parent if path.is_file() else path
        self._written = self._parsable = ConfigFile(self._folder / CONFIG_NAME, "")
        self._pruned = PrunedConfig(ModelConfig(), [])

    @property
    def is_valid(self) -> bool:
        return not any(finding.severity is Severity.ERROR for finding in self.findings)

    def check(self) -> None:
        try:
            config = self._parse()
        except LoadError as unreadable:
            self.report(Severity.ERROR, unreadable)
            return
        self.config = config
        if not self._options.hardware.gpus:
            self.report_pruned(Severity.WARNING, _needing_gpus(config))
        pruned = self._pruned
        if placement := pruned.run_until_passing(self._check_placement):
            self.findings += code.check_files(self.name, placement)
        for error in pruned.errors:
            self.report(Severity.ERROR, error)
        reported = len(pruned.errors)
        spec = pruned.run_until_passing(lambda config: self._check_spec(config, placement))
        for error in pruned.errors[reported:]:
            if self.auto_completes and "needs a data_type" in str(error):
                continue
            needs_size = "max_batch_size" in str(error) and not config.max_batch_size
            # ONNX and torch files never give one.
            if not (self.auto_completes and needs_size and config.backend not in (ONNX, PYTORCH)):
                self.report(Severity.ERROR, error)
        if placement and not any(field[0] in _SIGNATURE for field in pruned.missing):
            self.spec = spec

    def report(self, severity: Severity, error: LoadError) -> None:
        if isinstance(error, ConfigError):
            finding = self._at(severity, self._parsable.line_of(error.path), str(error))
        else:
            finding = from_text(self.name, severity, str(error), self.path)
        if finding[:5] not in (known[:5] for known in self.findings):
            self.findings.append(finding)

    def report_pruned(self, severity: Severity, errors: Iterable[ConfigError]) -> None:
        """Like `report`, for errors found in `self.config`, which lacks its faulty fields."""
        for error in map(self._pruned.as_written, errors):
            if not self._pruned.is_side_effect(error):
                self.report(severity, error)

    def _parse(self) -> ModelConfig:
        if self.path == self._folder and (stray := misplaced_config(self._folder)):
            problem = f"this is not read; a config must be at {self._folder / CONFIG_NAME}"
            self.findings.append(Finding(self.name, Severity.WARNING, str(stray), None, problem))
        self._written = self._parsable = ConfigFile.read(self._folder, self._options.config_name)
        mistakes: list[SyntaxMistake] = []
        try:
            config = self._written.parse()
        except LoadError:
            with contextlib.suppress(RecursionError):
                self._parsable, mistakes = drop_bad_fields(self._written)
            self.findings += [self._at(Severity.ERROR, m.line, m.problem) for m in mistakes]
            config = self._parsable.parse()
        self._pruned = PrunedConfig(config, [mistake.field for mistake in mistakes])
        return config

    def _check_placement(self, config: ModelConfig) -> ModelSpec:
        source = assemble(self.name, self.path, self._parsable, config, self._options)
        warnings = [*check_backend_support(config), *unknown_settings(config)]
        if config.backend in HOSTED:
            check_hosted(config)
        *_, newest = placements = [source.placement(version) for version in source.versions]
        if newest.environment and not newest.environment.exists():
            problem = f"the environment {newest.environment} does not exist"
            raise ConfigError(problem, "parameters", "EXECUTION_ENV_PATH")
        self.report_pruned(Severity.WARNING, warnings)
        self.versions = [placement.version for placement in placements]
        self.source_code = code.read(newest.file)
        self.auto_completes = not is_ensemble(config) and (
            newest.backend != PYTHON or "auto_complete_config" in self.source_code
        )
        return newest

    def _check_spec(self, config: ModelConfig, placement: ModelSpec | None) -> ModelSpec:
        if placement:
            assemble(self.name, self.path, self._parsable, config, self._options)
        else:  # its files have errors, but its config can still be checked
            config.platform = ENSEMBLE if is_ensemble(config) else config.platform
            placement = ModelSpec(self.name, "", config.platform, folder=self._folder)
        spec = full_spec(config, placement)
        warnings = check_settings(config, spec)
        if not self.auto_completes and not spec.steps:
            build_warmups(config, spec)
            if spec.backend == PYTHON and not (spec.outputs or spec.inputs or self._pruned.missing):
                warnings.append(ConfigError("no input or output is declared"))
        self.report_pruned(Severity.WARNING, warnings)
        self.config = config
        return spec

    def _at(self, severity: Severity, line: int | None, problem: str) -> Finding:
        quoted = self._written.text.split("\n")[line - 1].strip()[:200] if line else ""
        file = self._written.path if self._written.path.exists() else self.path
        return Finding(self.name, severity, str(file), line, problem, quoted)


def _needing_gpus(config: ModelConfig) -> Iterable[ConfigError]:
    """Only warnings, since a repository is often checked on one machine and served on another."""
    problem = "this machine has no GPU; to serve the model here, give --cpu-fallback"
    for index, group in enumerate(config.instance_group):
        if group.kind == group.KIND_GPU:
            yield ConfigError(problem, "instance_group", index, "kind")
