"""The routes that hosted scripts ask for, as the models that are loaded come and go."""

from collections import defaultdict
from urllib.parse import unquote

from inferlane.core.errors import Code, InferenceError
from inferlane.http_api import hosted
from inferlane.http_api.routes import GET, Match, Route
from inferlane.http_api.status import HttpError
from inferlane.repository.repository import Repository

_HEALTH = "health"


class ScriptRoutes:
    """Each is at its own path, and under `/models/NAME` for when two models want the same."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._as_of: object = None
        # By path and method: each model's name, and the path as that model knows it.
        self._table: dict[str, dict[str, dict[str, str]]] = {}

    def match(self, method: str, raw_path: str) -> Match | None:
        """Raises InferenceError."""
        if self._as_of is not self._repository.next_change():
            self._rebuild()
        path = unquote(raw_path).rstrip("/")
        if not (methods := self._table.get(path)):
            return None
        if _HEALTH in methods and method in GET:
            return Route(GET, path, hosted.health, is_probe=True), tuple(methods[_HEALTH])
        allowed = tuple(m for key in methods for m in (GET if key == _HEALTH else (key,)))
        if len(models := methods.get(method, {})) > 1:
            choices = ", ".join(f"/models/{name}{path}" for name in models)
            raise HttpError(409, f"several models have the route {path}; call one of {choices}")
        return Route(allowed, path, hosted.call), next(iter(models.items()), ())

    def refuse_while_loading(self) -> None:
        """A script's routes are known only once it has run."""
        if not self._repository.started:
            raise InferenceError(Code.UNAVAILABLE, "the models are still loading")

    def _rebuild(self) -> None:
        self._as_of = self._repository.next_change()
        self._table = defaultdict(lambda: defaultdict(dict))
        newest = {s.servable.spec.name: s.servable.spec for s in self._repository.all_served()}
        for name, spec in newest.items():
            if spec.plan and spec.plan.routes:
                for method, path in (*spec.plan.routes, (_HEALTH, spec.plan.health_path)):
                    for prefix in ("", f"/models/{name}"):
                        self._table[prefix + path.rstrip("/")][method][name] = path
