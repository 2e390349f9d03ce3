"""Finds the models that a script hands to `ModelServer` or `KFServer`."""

import importlib.util
import inspect
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from inferlane.core import hosting
from inferlane.core.errors import LoadError
from inferlane.runtimes.base import Config, Instance
from inferlane.runtimes.hosted import script
from inferlane.runtimes.kserve import kfserving


class Captured(NamedTuple):
    models: list[Any]
    workers: int


def capture(instance: Instance, config: Config) -> Captured:
    file, started = Path(instance.file), list[Captured]()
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
        started.append(Captured([*models, *others], int(getattr(server, "workers", 1) or 1)))

    # One that is not prepared would start its real server.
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
    if started and not started[0].models:
        raise LoadError(f"{file} starts its server with no model")
    if started:
        return started[0]
    packages[-1]["KFServer"]()  # which reads the flags that name a predictor
    bases = tuple(package["KFModel"] for package in packages)
    kind = script.only_class(module, bases, "Model", script.setting(config, hosting.CLASS_NAME))
    names = [instance.model][: len(inspect.signature(kind).parameters)]
    try:
        inspect.signature(kind).bind(*names)
    except TypeError as error:
        raise LoadError(
            f"{kind.__name__} cannot be made from a name alone ({error}); end the file with "
            f"ModelServer().start([{kind.__name__}(...)])"
        ) from None
    return Captured([kind(*names)], 1)


def _names(source: str, package: str) -> bool:
    return bool(re.search(rf"^[ \t]*(import|from) .*\b{package}\b", source, re.M))


def _prepare(name: str, start: Any) -> dict[str, Any]:
    """Returns the package's members."""
    if name == "kfserving":
        kfserving.install()
    try:
        members = vars(importlib.import_module(name))
    except ModuleNotFoundError as error:
        raise script.needing(name) if error.name == name else error from None
    for old, new in (("KFModel", "Model"), ("KFServer", "ModelServer")):
        members.setdefault(old, members.get(new))
    members["KFServer"].start = script.stopping(start)
    return members
