"""The real platform: CUDA, without paying for torch in a worker that never meets a GPU."""

import sys

from inferlane.core.errors import describe
from inferlane.devices.base import Device


class CudaPlatform:
    def open(self, device_id: int) -> Device:
        try:
            from inferlane.devices.cuda import CudaDevice
        except ModuleNotFoundError as error:
            raise RuntimeError(
                f"tensors on a GPU need torch: pip install 'inferlane[torch]' ({error})"
            ) from None
        return CudaDevice(device_id)

    def fault(self) -> str | None:
        # A model may have used CUDA by itself, with no device opened here.
        cuda = sys.modules.get("torch.cuda")
        if cuda is None or not cuda.is_initialized():
            return None
        try:
            for device_id in range(cuda.device_count()):
                if cuda.memory_reserved(device_id):  # asking any other would create a context
                    cuda.default_stream(device_id).query()  # every call repeats a sticky error
        except RuntimeError as error:
            return describe(error).splitlines()[0]
        return None
