"""Picks the runtime for a backend, importing only what that backend needs."""

import importlib.util
from typing import TYPE_CHECKING

from inferlane.worker.runtimes.base import Config, Instance, Runtime, Services
from inferlane.worker.runtimes.extras import explained

if TYPE_CHECKING:
    from inferlane.worker.runtimes.hosted.runtime import Adapter


def open_runtime(instance: Instance, services: Services) -> Runtime:
    if instance.backend == "python":
        from inferlane.worker.runtimes.triton_python.runtime import PythonRuntime

        return PythonRuntime(instance, services)

    if instance.backend in ("litserve", "kserve"):
        from inferlane.worker.runtimes.hosted.runtime import HostedRuntime

        return HostedRuntime(instance, services, _open_adapter)

    from inferlane.worker.runtimes.tensors.runtime import TensorRuntime

    try:
        if instance.backend == "transformers":
            from inferlane.worker.runtimes.transformers.runtime import TransformersRuntime

            return TransformersRuntime(instance, services)
        if instance.backend == "pytorch":
            from inferlane.worker.runtimes.torch.module import open_module

            return TensorRuntime(instance, services, open_module)
        # These two place their own work, so their lanes open no device.
        if instance.backend == "fil":
            from inferlane.worker.runtimes.forest.module import ForestModule

            return TensorRuntime(instance._replace(kind="CPU"), services, ForestModule)
        if instance.backend == "tensorflow":
            from inferlane.worker.runtimes.tensorflow.module import TensorFlowModule

            module = TensorFlowModule(instance, services)
            return TensorRuntime(instance._replace(kind="MODEL"), services, lambda *_: module)
        from inferlane.worker.runtimes.onnx.module import OnnxModule

        return TensorRuntime(instance, services, OnnxModule)
    except ModuleNotFoundError as error:
        raise explained(instance.backend, error) from None


def _open_adapter(instance: Instance, services: Services, config: Config) -> "Adapter":
    from inferlane.worker.runtimes.hosted import script

    if instance.backend == "kserve" and instance.file.endswith(".py"):
        from inferlane.worker.runtimes.kserve.adapter import KServeAdapter

        return KServeAdapter(instance, services, config)
    package = "litserve" if instance.backend == "litserve" else "torch"
    if not importlib.util.find_spec(package):
        raise script.missing_package(package)
    if instance.backend == "litserve":
        from inferlane.worker.runtimes.litapi.adapter import LitAdapter

        return LitAdapter(instance, services, config)
    from inferlane.worker.runtimes.kserve.pytorch import TorchFolderAdapter

    return TorchFolderAdapter(instance, services, config)
