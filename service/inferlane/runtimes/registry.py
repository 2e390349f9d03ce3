"""Picks the runtime for a backend, importing only what that backend needs."""

from inferlane.core.errors import LoadError
from inferlane.runtimes.base import Instance, Runtime, Services

_EXTRAS = {"torch": "torch", "onnxruntime": "onnx"}


def open_runtime(instance: Instance, services: Services) -> Runtime:
    if instance.backend == "python":
        from inferlane.runtimes.triton_python.runtime import PythonRuntime

        return PythonRuntime(instance, services)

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
