"""Loads the models as a server would, with no port open."""

import logging
from collections.abc import Mapping

import uvloop

from inferlane.cli.checking.findings import Severity
from inferlane.cli.checking.model import CheckedModel
from inferlane.core.errors import LoadError
from inferlane.server.pool.launch.process import Launcher
from inferlane.server.repository.discovery.source import LoadOptions
from inferlane.server.repository.repository import Control, Repository

_FINALIZE_SECONDS = 10.0


def load(models: Mapping[str, CheckedModel], control: Control, options: LoadOptions) -> None:
    """Adds to each model's findings, and gives it the config that it ends up with."""
    log, handler = logging.getLogger("inferlane"), _WarningCollector(models)
    log.addHandler(handler)
    try:
        uvloop.run(_load(models, control, options))
    finally:
        log.removeHandler(handler)


async def _load(models: Mapping[str, CheckedModel], control: Control, options: LoadOptions) -> None:
    repository = Repository(control, Launcher(), options)
    try:
        await repository.load_initial()
        failures = repository.failures()
        for name, model in models.items():
            steps = model.config.ensemble_scheduling.step if model.config else ()
            if name not in failures:
                if model.is_valid:
                    model.config, model.auto_completes = repository.served(name, "").config, False
            elif model.is_valid and not any(step.model_name in failures for step in steps):
                model.report(Severity.ERROR, failures[name])
    finally:
        await repository.close(_FINALIZE_SECONDS)


class _WarningCollector(logging.Handler):
    def __init__(self, models: Mapping[str, CheckedModel]) -> None:
        super().__init__(logging.WARNING)
        self._models = models

    def emit(self, record: logging.LogRecord) -> None:
        model, text = self._models.get(getattr(record, "model", "")), record.getMessage()
        is_known = (
            text.startswith(("failed to load", "there is no GPU")) or " is not read; " in text
        )
        if model and model.is_valid and not is_known:
            model.report(Severity.WARNING, LoadError(text))
