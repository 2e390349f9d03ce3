"""The routes that hosted scripts ask for, as the models that are loaded come and go."""

import re
from collections import defaultdict
from urllib.parse import unquote

from aiohttp import web

from inferlane.core.request import Demand
from inferlane.server.api.access import Scope
from inferlane.server.repository.directory import Directory
from inferlane.server.transports.http import hosted
from inferlane.server.transports.http.gateway import Gateway
from inferlane.server.transports.http.routes import GET, POST, Match, Route, find
from inferlane.server.transports.http.status import HttpError

_HEALTH = "health"
_NAMED = re.compile("/models/([^/]+)/.*")
_KSERVE_ROUTES = (
    Route(POST, hosted.V1_CALL.pattern, hosted.v1_call),
    Route(GET, "/v1/models/([^/]+)", hosted.v1_status, Scope.NONE),
    Route(GET, "/v1/models", hosted.v1_list),
    Route(GET, "/v2/models", hosted.v2_list),
    Route(GET, "", hosted.root, Scope.NONE),
)


class ScriptRoutes:
    """Each route is at its own path, and under `/models/NAME` in case two models share a path."""

    def __init__(self, repository: Directory) -> None:
        self._repository = repository
        self._as_of: object = None
        # By path and method: each model's name, and the path as that model knows it.
        self._table: dict[str, dict[str, dict[str, str]]] = {}

    def match(self, method: str, raw_path: str) -> Match | None:
        """A script's route, or else one of KServe's. Raises InferenceError."""
        if not (methods := self.methods(raw_path)):
            if self._repository.on_demand and (named := _NAMED.fullmatch(raw_path)):
                return Route((method,), raw_path, self._load_and_call), (unquote(named[1]),)
            return find(_KSERVE_ROUTES, raw_path)
        path = _decoded(raw_path)
        if _HEALTH in methods and method in GET:
            return Route(GET, path, hosted.health, Scope.NONE), tuple(methods[_HEALTH])
        allowed = tuple(m for key in methods for m in (GET if key == _HEALTH else (key,)))
        if len(models := methods.get(method, {})) > 1:
            choices = ", ".join(f"/models/{name}{path}" for name in models)
            raise HttpError(409, f"several models have the route {path}; call one of {choices}")
        return Route(allowed, path, hosted.call), next(iter(models.items()), ())

    def methods(self, raw_path: str) -> dict[str, dict[str, str]]:
        """What the scripts have at this path, by method."""
        if self._as_of is not self._repository.next_change():
            self._rebuild()
        return self._table.get(_decoded(raw_path), {})

    async def _load_and_call(
        self, gateway: Gateway, http: web.BaseRequest, name: str
    ) -> web.StreamResponse:
        """A script's routes are known only once it has run."""
        body = await gateway.bodies.read_json(http)
        await self._repository.bring_in(name, Demand(len(body)))
        methods = self.methods(http.rel_url.raw_path)
        if _HEALTH in methods and http.method in GET:
            return await hosted.health(gateway, http, name)
        if (path := methods.get(http.method, {}).get(name)) is None:
            self._repository.find(name, "")  # raises if there is no such model
            raise HttpError(
                404, f"Not Found: '{name}' has no route {http.method} {http.path[:200]}"
            )
        return await hosted.call(gateway, http, name, path, body, has_turn=True)

    def _rebuild(self) -> None:
        self._as_of = self._repository.next_change()
        self._table = defaultdict(lambda: defaultdict(dict))
        newest = {s.servable.spec.name: s.servable.spec for s in self._repository.all_served()}
        for name, spec in newest.items():
            if routes := spec.signature.routes:
                for method, path in (*routes, (_HEALTH, spec.signature.health_path)):
                    for prefix in ("", f"/models/{name}"):
                        self._table[prefix + path.rstrip("/")][method][name] = path


def _decoded(raw_path: str) -> str:
    return unquote(raw_path).rstrip("/")
