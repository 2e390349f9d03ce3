"""Finds the models that a script hands to `ModelServer` or `KFServer`."""

import importlib.util
import inspect
import re
import sys
from pathlib import Path
from typing import Any

from inferlane.core.errors import LoadError
from inferlane.worker.runtimes.base import Config, Instance
from inferlane.worker.runtimes.hosted import script
from inferlane.worker.runtimes.kserve import kfserving


def capture(instance: Instance, config: Config) -> tuple[list[Any], int]:
    """The script's models, and the number of workers that it asks for."""
    file = Path(instance.file)
    started: list[tuple[list[Any], int]] = []
    source = script.source_with_siblings(file)

    def start(server: Any, models: Any, *arguments: Any, **options: Any) -> None:
        if getattr(server, "ssl_certfile", None):
            raise LoadError(
                "ModelServer is given a certificate, which a script cannot set here; take it out, "
                "and start inferlane with --http-use-ssl and --grpc-use-ssl"
            )
        if not isinstance(models, list | tuple):
            script.refuse(f"a {type(models).__name__} of models", "there is none; give a list")
        registered = getattr(getattr(server, "registered_models", None), "models", {})
        others = [model for model in registered.values() if model not in models]
        started.append(([*models, *others], int(getattr(server, "workers", 1) or 1)))
        raise script.ServerStarted

    # Patch every package that the script may use, or it would start a real server.
    is_old = _names(source, "kfserving") and not _names(source, "kserve")
    has_new = not is_old and (importlib.util.find_spec("kserve") or _names(source, "kserve"))
    packages = [_prepare(name, start) for name in ("kfserving", "kserve")[: 2 if has_new else 1]]
    has_class = re.search(r"^class .*Model\b", source, re.M)
    is_bare_class = has_class and not re.search(r"ModelServer|KFServer", source)
    module = script.run_file(file, as_main=not is_bare_class)
    app = getattr(sys.modules.get("kserve.model_server"), "app", None)
    for middleware in getattr(app, "user_middleware", ()):
        name = getattr(middleware.kwargs.get("dispatch", middleware.cls), "__name__", "")
        script.refuse(f"the middleware {name}", "the model might be open to callers now kept out")
    if started:
        models, workers = started[0]
        if not models:
            raise LoadError(f"{file} starts its server with no model")
        return models, workers
    packages[-1]["KFServer"]()  # which reads the flags that name a predictor
    bases = tuple(package["KFModel"] for package in packages)
    kind = script.only_class(module, bases, "Model", script.setting(config, script.CLASS_NAME))
    names = [instance.model][: len(inspect.signature(kind).parameters)]
    try:
        inspect.signature(kind).bind(*names)
    except TypeError as error:
        raise LoadError(
            f"{kind.__name__} cannot be made from a name alone ({error}); end the file with "
            f"ModelServer().start([{kind.__name__}(...)])"
        ) from None
    return [kind(*names)], 1


def _names(source: str, package: str) -> bool:
    return bool(re.search(rf"^[ \t]*(import|from) .*\b{package}\b", source, re.M))


def _prepare(name: str, start: Any) -> dict[str, Any]:
    """Replaces the `start` of the package's server, and returns the package's members."""
    if name == "kfserving":
        kfserving.install()
    try:
        members = vars(importlib.import_module(name))
    except ModuleNotFoundError as error:
        raise script.missing_package(name) if error.name == name else error from None
    for old, new in (("KFModel", "Model"), ("KFServer", "ModelServer")):
        members.setdefault(old, members.get(new))
    members["KFServer"].start = start
    return members
