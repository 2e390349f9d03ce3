"""The real worker, on the simulated device."""

import json
import os
import threading

from inferlane.worker.devices.staging import Staging
from inferlane.worker.main import Worker, main
from inferlane.worker.runtimes.registry import open_runtime
from inferlane.worker.runtimes.tensors.runtime import TensorRuntime
from tests.worker.devices import (
    kernels_simulated,
    simulated,
    simulated_graphs,
    simulated_ipc,
    simulated_onnx,
)


def open_simulated(instance, services):
    if instance.backend == "pytorch":
        return TensorRuntime(instance, services, simulated_graphs.open_module)
    return open_runtime(instance, services)


def poison_and_give_back(staging, buffer, give_back=Staging.give_back):
    buffer.fill(simulated.POISON)  # as its next user might, at once
    give_back(staging, buffer)


def forbid_waits_in_the_inbox():
    """The worker ends if it waits for the device while it handles a message."""
    handling, handle, synchronize = threading.local(), Worker._handle, simulated.Event.synchronize

    def marked(worker, message):
        handling.message = message
        handle(worker, message)
        handling.message = None

    def checked(event):
        if message := getattr(handling, "message", None):
            print(f"the inbox waits for the device, at {type(message).__name__}")
            os._exit(1)
        synchronize(event)

    Worker._handle, simulated.Event.synchronize = marked, checked


if __name__ == "__main__":
    settings = json.loads(os.environ["SIMULATION"])
    simulated_onnx.install()
    simulated_ipc.install(settings.get("troubles"))
    forbid_waits_in_the_inbox()
    Staging.give_back = poison_and_give_back
    platform = simulated.Platform(settings.get("seed", 0), settings.get("hold_for_kernels", 0))
    kernels_simulated.platform = platform
    main(platform, open_simulated)
