"""Picks the runtime for a backend, importing only what that backend needs."""

import importlib.util
from typing import TYPE_CHECKING

from inferlane.core import hosting
from inferlane.core.errors import LoadError
from inferlane.runtimes.base import Config, Instance, Runtime, Services

if TYPE_CHECKING:
    from inferlane.runtimes.hosted.runtime import Guest

_EXTRAS = {"torch": "torch", "onnxruntime": "onnx"}


def open_runtime(instance: Instance, services: Services) -> Runtime:
    if instance.backend == "python":
        from inferlane.runtimes.triton_python.runtime import PythonRuntime

        return PythonRuntime(instance, services)

    if instance.backend in hosting.HOSTED:
        from inferlane.runtimes.hosted.runtime import HostedRuntime

        return HostedRuntime(instance, services, _open_guest)

    from inferlane.runtimes.tensors.runtime import TensorRuntime

    try:
        if instance.backend == "pytorch":
            from inferlane.runtimes.torch.module import TorchModule

            return TensorRuntime(instance, services, TorchModule)
        from inferlane.runtimes.onnx.module import OnnxModule

        return TensorRuntime(instance, services, OnnxModule)
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        raise LoadError(
            f"the {instance.backend} backend needs {error.name}, which is not installed; "
            f"install inferlane with its extra, inferlane[{_EXTRAS[error.name]}]"
        ) from None


def _open_guest(instance: Instance, services: Services, config: Config) -> "Guest":
    from inferlane.runtimes.hosted import script

    if instance.backend == hosting.KSERVE and instance.file.endswith(".py"):
        from inferlane.runtimes.kserve.guest import KServeGuest

        return KServeGuest(instance, services, config)
    package = "litserve" if instance.backend == hosting.LITSERVE else "torch"
    if not importlib.util.find_spec(package):
        raise script.needing(package)
    if instance.backend == hosting.LITSERVE:
        from inferlane.runtimes.litapi.guest import LitGuest

        return LitGuest(instance, services, config)
    from inferlane.runtimes.kserve.pytorch import TorchFolderGuest

    return TorchFolderGuest(instance, services, config)
