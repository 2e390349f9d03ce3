"""Picks the runtime for a backend, importing only what that backend needs."""

from inferlane.runtimes.base import Instance, Runtime, Services


def open_runtime(instance: Instance, services: Services) -> Runtime:
    from inferlane.runtimes.triton_python.runtime import PythonRuntime

    return PythonRuntime(instance, services)
