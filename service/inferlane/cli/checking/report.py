"""Checks every model of some repositories."""

from inferlane.cli.checking import trial
from inferlane.cli.checking.findings import Finding, Severity
from inferlane.cli.checking.model import CheckedModel
from inferlane.cli.checking.speed import lost_speed
from inferlane.cli.checking.wiring import EnsembleChecker
from inferlane.core.errors import LoadError
from inferlane.core.spec import TRANSFORMERS
from inferlane.server.repository.discovery.folders import find_models
from inferlane.server.repository.discovery.source import LoadOptions
from inferlane.server.repository.repository import Control


def check_models(control: Control, options: LoadOptions, *, load: bool) -> dict[str, list[Finding]]:
    """Each model's findings, in the order of their lines. Raises StartupError."""
    models = {}
    for name, paths in find_models(control.paths, control.lone_name).items():
        model = models[name] = CheckedModel(name, paths[0], options)
        try:
            model.check()
        except OSError as error:
            model.report(
                Severity.ERROR, LoadError(f"cannot read {error.filename}: {error.strerror}")
            )
        for other in paths[1:]:
            model.report(Severity.ERROR, LoadError(f"{other} has the same name"))
    wiring = EnsembleChecker(models, will_load=load)
    for name in models:
        wiring.check(name)
    if load:
        trial.load(models, control, options)
    for model in models.values():
        if model.config and model.config.backend != TRANSFORMERS:  # which sets its own batching
            hints = lost_speed(model.config, model.source_code, is_final=not model.auto_completes)
            model.report_pruned(Severity.SPEED, hints)
    return {
        name: sorted(model.findings, key=lambda finding: (finding.file, finding.line or 0))
        for name, model in models.items()
    }
