"""Which paths are OpenAI's. They exist only beside a text model, and yield to hosted scripts."""

import functools

from aiohttp import web

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Demand
from inferlane.core.spec import TRANSFORMERS
from inferlane.server.api.access import Scope
from inferlane.server.repository.directory import Directory
from inferlane.server.transports.http import fields, hosted
from inferlane.server.transports.http.content import Content
from inferlane.server.transports.http.gateway import Gateway
from inferlane.server.transports.http.hosted_routes import ScriptRoutes
from inferlane.server.transports.http.openai import errors, models, options, prompts
from inferlane.server.transports.http.openai.completions import complete
from inferlane.server.transports.http.openai.embeddings import embeddings
from inferlane.server.transports.http.openai.rerank import rerank
from inferlane.server.transports.http.routes import GET, POST, Handler, Match, Route, find

_HANDLERS: dict[str, Handler] = {
    "/v1/chat/completions": functools.partial(complete, prompts.read_chat),
    "/v1/completions": functools.partial(complete, prompts.read_completion),
    "/v1/embeddings": embeddings,
    "/v1/rerank": rerank,
}
_MODEL_ROUTES = (
    Route(GET, "/v1/models", models.list_models),
    Route(GET, "/v1/models/([^/]+)", models.describe_model, Scope.NONE),
)


class OpenAIRoutes:
    def __init__(self, repository: Directory, scripts: ScriptRoutes) -> None:
        self._repository = repository
        self._scripts = scripts
        self._as_of: object = None
        self._served: dict[str, str] = {}

    def owns(self, method: str, raw_path: str) -> bool:
        """Whether the call is ours to answer, so that its errors have OpenAI's form."""
        if not raw_path.startswith("/v1/") or hosted.V1_CALL.fullmatch(raw_path.removesuffix("/")):
            return False
        is_shared = method in POST and raw_path.removesuffix("/") in _HANDLERS
        if is_shared and self._repository.on_demand:  # it may name one that is not loaded
            return True
        return (is_shared or not self._scripts.methods(raw_path)) and bool(self._text_models())

    def match(self, method: str, raw_path: str) -> Match | None:
        if not self.owns(method, raw_path):
            return None
        if (path := raw_path.removesuffix("/")) in _HANDLERS:
            return Route(POST, path, self._post), (path,)
        return find(_MODEL_ROUTES, raw_path)

    def not_found(self, method: str, raw_path: str) -> InferenceError | None:
        """The error for a path that has no route, if its caller speaks OpenAI's API."""
        if raw_path.removesuffix("/") in _HANDLERS:
            problem = "no text model is served, such as one with the backend transformers"
            return errors.model_not_found(f"Not Found: {problem}")
        if self.owns(method, raw_path):
            known = ", ".join(("/v1/models", *_HANDLERS))
            problem = f"no route has the path {raw_path[:200]}; of OpenAI's there are {known}"
            return errors.OpenAIError(Code.NOT_FOUND, f"Not Found: {problem}", "", "unknown_url")
        return None

    async def _post(
        self, gateway: Gateway, http: web.BaseRequest, path: str
    ) -> web.StreamResponse | Content:
        if "POST" not in self._scripts.methods(path):
            return await _HANDLERS[path](gateway, http, await gateway.bodies.read_json(http))
        # A script answers whatever the body's model is, so it keeps all but the text models' names.
        data = await gateway.bodies.read_json(http)
        name = await gateway.offloader.read(len(data), _model_in, data)
        await self._repository.bring_in(name, Demand(len(data), is_new_work=False))
        found = None if name in self._text_models() else self._scripts.match("POST", path)
        if found and found[1]:
            script, own_path = found[1]
            return await hosted.call(gateway, http, script, own_path, data)
        return await _HANDLERS[path](gateway, http, data)

    def _text_models(self) -> set[str]:
        """With those that are loading, so that a script does not answer in their name."""
        if self._as_of is not self._repository.next_change():
            self._as_of = self._repository.next_change()
            self._served = models.tasks(self._repository)
        return {*self._served, *self._repository.starting_with(TRANSFORMERS)}


def _model_in(data: bytes) -> str:
    try:
        return options.model_name("model", fields.document(data).get("model"))
    except InferenceError:  # the script may take a body that we would not
        return ""
