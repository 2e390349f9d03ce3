"""The real platform: CUDA, without paying for torch in a worker that never meets a GPU."""

import sys

from inferlane.worker.devices import driver
from inferlane.worker.devices.base import Device


class CudaPlatform:
    def open(self, device_id: int) -> Device:
        try:
            from inferlane.worker.devices.cuda import CudaDevice
        except ModuleNotFoundError as error:
            raise RuntimeError(
                f"tensors on a GPU need torch: pip install 'inferlane[torch]' ({error})"
            ) from None
        return CudaDevice(device_id)

    def fault(self) -> str | None:
        return driver.sticky_error()

    def release_memory(self) -> None:
        # A model may have used CUDA by itself, with no device opened here. ONNX Runtime needs
        # nothing, since a session's memory goes with it.
        if not (device_ids := driver.devices_in_use()):
            return
        if "torch" in sys.modules:
            from inferlane.worker.devices.cuda import empty_cache

            empty_cache(device_ids[0])
        if cupy := sys.modules.get("cupy"):
            for device_id in device_ids:
                cupy.cuda.Device(device_id).use()  # `with` would end by selecting GPU 0
                cupy.get_default_memory_pool().free_all_blocks()
