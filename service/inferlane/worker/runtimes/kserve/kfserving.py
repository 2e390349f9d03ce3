"""Stands in for the package `kfserving`, which no current Python can install."""

import argparse
import asyncio
import contextlib
import http.client
import importlib.util
import json
import logging
import sys
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote

from inferlane.worker.runtimes.hosted import documents
from inferlane.worker.runtimes.hosted.errors import StatusError


class KFModel:
    timeout = 600

    def __init__(self, name: str) -> None:
        self.name = name
        self.ready = False
        self.predictor_host = self.explainer_host = None

    def load(self) -> bool:
        self.ready = True
        return True

    def preprocess(self, request: Any) -> Any:
        return request

    def postprocess(self, response: Any) -> Any:
        return response

    async def predict(self, request: Any) -> Any:
        return await asyncio.to_thread(self._forward, request, "predictor_host", "predict")

    async def explain(self, request: Any) -> Any:
        return await asyncio.to_thread(self._forward, request, "explainer_host", "explain")

    def _forward(self, request: Any, setting: str, verb: str) -> Any:
        """Calls the remote predictor or explainer, as a transformer does."""
        if not (host := getattr(self, setting, None)):
            raise StatusError(501, f"{type(self).__name__} has neither {verb} nor a {setting}")
        connection = http.client.HTTPConnection(host, timeout=self.timeout)
        with contextlib.closing(connection):
            path, body = f"/v1/models/{quote(self.name)}:{verb}", documents.dumps(request)
            connection.request("POST", path, body, {"Content-Type": documents.JSON_TYPE})
            response = connection.getresponse()
            if response.status != http.client.OK:
                raise StatusError(response.status, response.read().decode(errors="replace"))
            return json.load(response)


class KFServer:
    def __init__(self, *arguments: Any, workers: int = 1, **options: Any) -> None:
        self.workers = workers


class Storage:
    @staticmethod
    def download(uri: str, out_dir: str | None = None) -> str:
        path = Path(uri.removeprefix("file://"))
        if not path.exists():
            raise FileNotFoundError(
                f"{uri} is not a local path. Put the files beside the script, and give "
                "`inferlane serve` the address of that folder"
            )
        if out_dir is None:
            return str(path)
        for file in path.iterdir() if path.is_dir() else [path]:
            if not (link := Path(out_dir, file.name)).exists():
                link.symlink_to(file.absolute())
        return out_dir


def install() -> None:
    """Registers the stand-in as `kfserving`, unless the real package is installed."""
    if importlib.util.find_spec("kfserving"):
        return
    parser = argparse.ArgumentParser(add_help=False)
    for flag, default in (("--http_port", 8080), ("--grpc_port", 8081), ("--workers", 1)):
        parser.add_argument(flag, type=int, default=default)
    package = sys.modules["kfserving"] = ModuleType("kfserving")
    vars(package).update(KFModel=KFModel, KFServer=KFServer, Storage=Storage, __path__=[])
    members: dict[str, dict[str, Any]] = {
        "kfmodel": {"KFModel": KFModel},
        "kfserver": {"KFServer": KFServer, "parser": parser},
        "storage": {"Storage": Storage},
        "constants": {"KFSERVING_LOGLEVEL": logging.INFO},
    }
    for name, values in members.items():
        module = sys.modules[f"kfserving.{name}"] = ModuleType(f"kfserving.{name}")
        vars(module).update(values)
        setattr(package, name, module)
