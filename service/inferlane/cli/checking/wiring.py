"""Checks each ensemble against its members, as their configs describe them."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from inferlane.cli.checking.findings import Severity
from inferlane.cli.checking.model import CheckedModel
from inferlane.core.errors import ConfigError, suggestion
from inferlane.core.spec import ModelSpec
from inferlane.server.repository.config.hosted import HOSTED
from inferlane.server.repository.config.settings import check_settings
from inferlane.server.scheduling.ensemble.graph import check_graph, check_member
from inferlane_protocol.model_config_pb2 import ModelEnsembling

_STEPS = ("ensemble_scheduling", "step")


class EnsembleChecker:
    def __init__(self, models: Mapping[str, CheckedModel], *, will_load: bool) -> None:
        self._models = models
        self._will_load = will_load
        self._specs: dict[str, ModelSpec | None] = {}

    def check(self, name: str, within: tuple[str, ...] = ()) -> ModelSpec | None:
        """Returns the model's spec, if it is known. `within` are the ensembles that contain it."""
        model = self._models[name]
        if name in within:
            way = " -> ".join((*within[within.index(name) :], name))
            problem = ConfigError(f"ensembles contain each other: {way}", _STEPS[0])
            model.report(Severity.ERROR, problem)
            return None
        if name not in self._specs:
            steps = model.config.ensemble_scheduling.step if model.config else ()
            members = [
                self._member(model, n, step, (*within, name)) for n, step in enumerate(steps)
            ]
            self._specs[name] = self._link(model, members) if steps else model.spec
        return self._specs[name]

    def _member(
        self, model: CheckedModel, index: int, step: ModelEnsembling.Step, within: tuple[str, ...]
    ) -> ModelSpec | None:
        name, where = step.model_name, (*_STEPS, index, "model_name")
        member = self._models.get(name)
        if member is None and not self._may_come_from_script(name):
            others = self._models.keys() - {model.name}
            problem = f"model '{name}' is not in the repository{suggestion(name, others)}"
            if not others:
                problem += "; check the folder that holds the ensemble and its members"
            model.report_pruned(Severity.ERROR, [ConfigError(problem, *where)])
            return None
        spec = self.check(name, within) if member else None
        versions = member.versions if member and step.model_version > 0 else []
        if versions and str(step.model_version) not in versions:
            problem = f"model '{name}' serves only version {', '.join(versions)}"
            model.report(Severity.ERROR, ConfigError(problem, *_STEPS, index, "model_version"))
        has_outputs = spec and spec.outputs
        if not member or (member.auto_completes and member.is_valid and not has_outputs):
            if not self._will_load:
                problem = f"the tensors of '{name}' are known once it loads; --load checks them"
                model.report(Severity.NOTE, ConfigError(problem, *where))
            return None
        return spec

    def _link(self, model: CheckedModel, members: list[ModelSpec | None]) -> ModelSpec | None:
        spec, config = model.spec, model.config
        if spec is None or config is None:
            return None
        known = {index: member for index, member in enumerate(members) if member}
        fit = [
            self._passes(model, [member], check_member, spec, index, spec.steps[index], member)
            for index, member in known.items()
        ]
        specs = list(known.values())
        if len(known) < len(members) or not all(fit):
            return None
        if not self._passes(model, specs, check_graph, spec, specs):
            return None
        spec = replace(spec, decoupled=check_graph(spec, specs).decoupled)
        self._passes(model, [], check_settings, config, spec)
        return spec

    def _passes(
        self,
        model: CheckedModel,
        members: list[ModelSpec],
        check: Callable[..., object],
        *arguments: object,
    ) -> bool:
        try:
            check(*arguments)
        except ConfigError as error:
            if not any(self._models[member.name].auto_completes for member in members):
                model.report(Severity.ERROR, error)
            elif not self._will_load:
                doubt = f"{error} (unless a member's file completes its config; --load tells)"
                model.report(Severity.WARNING, ConfigError(doubt, *error.path))
            return False
        return True

    def _may_come_from_script(self, name: str) -> bool:
        """A hosted script's extra APIs become models named SCRIPT_..., but only once it runs."""
        return any(
            model.config and model.config.backend in HOSTED and name.startswith(f"{owner}_")
            for owner, model in self._models.items()
        )
