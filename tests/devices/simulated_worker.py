"""The real worker, on the simulated device."""

import json
import os

from inferlane.devices.completions import Completions
from inferlane.devices.staging import Staging
from inferlane.runtimes.registry import open_runtime
from inferlane.runtimes.tensors.runtime import TensorRuntime
from inferlane.worker.main import main
from tests.devices import guards, kernels_simulated, simulated, simulated_onnx


def open_simulated(instance, services):
    if instance.backend == "pytorch":
        return TensorRuntime(instance, services, kernels_simulated.Module)
    return open_runtime(instance, services)


def poison_and_give_back(staging, buffer, give_back=Staging.give_back):
    buffer.fill(simulated.POISON)  # as its next user might, at once
    give_back(staging, buffer)


if __name__ == "__main__":
    settings = json.loads(os.environ["SIMULATION"])
    simulated_onnx.install()
    Staging.give_back = poison_and_give_back
    if guard := settings.get("without"):
        methods = (
            (simulated.Stream, "wait"),
            (simulated.Event, "synchronize"),
            (Completions, "hold"),
        )
        guards.remove(guard, *methods)
    platform = simulated.Platform(settings.get("seed", 0), settings.get("hold_for_kernels", 0))
    kernels_simulated.platform = platform
    main(platform, open_simulated)
