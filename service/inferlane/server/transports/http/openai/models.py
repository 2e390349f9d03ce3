"""The text models that are served: finding one by its name, and listing them."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from aiohttp import web

from inferlane.core.errors import Code, InferenceError, suggestion
from inferlane.core.request import Demand, Servable
from inferlane.core.text_models import EMBED, GENERATE, RERANK
from inferlane.server.repository.directory import Directory
from inferlane.server.transports.http import hosted
from inferlane.server.transports.http.gateway import Gateway
from inferlane.server.transports.http.openai import errors
from inferlane.server.transports.http.responses import VERSION_HEADER
from inferlane.server.transports.http.status import answer

T = TypeVar("T")

_ROUTES_BY_TASK = {
    EMBED: "/v1/embeddings",
    RERANK: "/v1/rerank",
    GENERATE: "/v1/chat/completions or /v1/completions",
}


def tasks(repository: Directory) -> dict[str, str]:
    """Each text model's task, by its name."""
    specs = {each.servable.spec.name: each.servable.spec for each in repository.all_served()}
    return {name: spec.signature.task for name, spec in specs.items() if spec.signature.task}


async def find(gateway: Gateway, name: str, task: str) -> Servable:
    """Raises InferenceError."""
    repository = gateway.service.catalog
    try:
        model = await gateway.service.pick(name)
    except InferenceError as error:
        if error.code is not Code.NOT_FOUND:
            raise
        problem = f"{error.message}. {_choices(repository, task)}"
        if name not in repository:
            # A Hub name is not taken for its last part, since two owners may use the same one.
            near = suggestion(name.rpartition("/")[2], tasks(repository)) or "."
            problem = f"no model is named '{name}'{near} {_choices(repository, task)}"
        raise errors.model_not_found(problem) from None
    if (actual := model.spec.signature.task) != task:
        what = f"has the task {actual}, not {task}" if actual else "is not a text model"
        route = _ROUTES_BY_TASK.get(actual, f"/v2/models/{model.spec.name}")
        problem = f"model '{name}' {what}; call it through {route}. {_choices(repository, task)}"
        raise errors.OpenAIError(Code.INVALID_ARG, problem, "model")
    return model


async def on_one_load(
    gateway: Gateway, name: str, task: str, nbytes: int, work: Callable[[Servable], Awaitable[T]]
) -> T:
    """For work that submits requests over time. Raises InferenceError.

    A reload may retire the model between two of them. The work then starts over on the new load,
    since numbers from two loads cannot be compared.
    """
    async with gateway.service.catalog.holding(name, Demand(nbytes)):
        model = await find(gateway, name, task)
        try:
            return await work(model)
        except InferenceError as error:
            served = gateway.service.catalog.all_served(model.spec.name)
            if error.code is not Code.UNAVAILABLE or any(
                s.servable.spec is model.spec for s in served
            ):
                raise
        return await work(await find(gateway, name, task))


def version_header(gateway: Gateway, model: Servable) -> dict[str, str]:
    listing = gateway.service.catalog.listing(model.spec.name)
    return {VERSION_HEADER: model.spec.version} if listing and listing.split else {}


def _choices(repository: Directory, task: str) -> str:
    found = tasks(repository)
    if names := [name for name in found if found[name] == task]:
        return f"The models for this route are: {', '.join(names)}"
    others = ", ".join(f"{name} ({found[name]})" for name in found)
    return f"No model has the task {task}" + (f"; the text models are: {others}" if others else "")


async def list_models(gateway: Gateway, http: web.BaseRequest) -> web.Response:
    """KServe's clients read `models` in the same answer."""
    document: dict[str, Any] = hosted.v1_models(gateway)
    found = tasks(gateway.service.catalog)
    ours = [hosted.openai_model(name) for name in found if found[name] in _ROUTES_BY_TASK]
    return answer(document | {"object": "list", "data": [*ours, *document.get("data", ())]})


async def describe_model(gateway: Gateway, http: web.BaseRequest, name: str) -> web.Response:
    """This is also KServe's probe, which needs no token. So its errors list no models."""
    try:
        model = gateway.service.catalog.find(name, "")
    except InferenceError as error:
        if error.code is Code.NOT_FOUND:
            raise errors.model_not_found(error.message) from None
        raise
    if not model.spec.signature.task:
        return await hosted.v1_status(gateway, http, name)
    is_ready = await gateway.service.is_model_ready(name, "")
    document = {**hosted.openai_model(name), "name": name, "ready": is_ready}
    if document["ready"]:
        return answer(document)
    not_ready = InferenceError(Code.UNAVAILABLE, f"model '{name}' is not ready")
    return answer(document | errors.error_document(not_ready), 503)
