"""Asks NVIDIA's driver about the contexts that any library of this process has opened.

torch, CuPy and ONNX Runtime all work in a device's primary context. Nothing here loads the
driver, initialises it or opens a context.
"""

import ctypes
import os
from ctypes import byref

_LIBRARY = "libcuda.so.1"
# Success, out of memory, work still queued, and the errors of a graph's capture.
_USABLE = (0, 2, 600, *range(900, 909))
_KERNEL_FAULTS = range(700, 720)


def devices_in_use() -> list[int]:
    driver = _loaded_driver()
    return list(_active_devices(driver)) if driver else []


def sticky_error() -> str | None:
    """The error that has ended one of the contexts, if any has."""
    if driver := _loaded_driver():
        for device in _active_devices(driver).values():
            if (status := _query(driver, device)) not in _USABLE:
                text = ctypes.c_char_p()
                driver.cuGetErrorString(status, byref(text))
                return f"CUDA error {status}: {(text.value or b'unknown').decode()}"
    return None


def _loaded_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD)
    except OSError:
        return None


def _active_devices(driver: ctypes.CDLL) -> dict[int, ctypes.c_int]:
    """The driver's handle for each device that has a context, by the device's number."""
    count, devices = ctypes.c_int(), {}
    driver.cuDeviceGetCount(byref(count))  # it stays 0 if no library has initialised the driver
    for number in range(count.value):
        device, flags, is_active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
        driver.cuDeviceGet(byref(device), number)
        status = driver.cuDevicePrimaryCtxGetState(device, byref(flags), byref(is_active))
        if is_active.value or status in _KERNEL_FAULTS:  # it may give an earlier launch's error
            devices[number] = device
    return devices


def _query(driver: ctypes.CDLL, device: ctypes.c_int) -> int:
    """A lost context repeats its error to every call. This one does not wait for queued work."""
    context = ctypes.c_void_p()
    status: int = driver.cuDevicePrimaryCtxRetain(byref(context), device)
    if not status:
        if not (status := driver.cuCtxPushCurrent_v2(context)):
            status = driver.cuStreamQuery(None)
            driver.cuCtxPopCurrent_v2(byref(context))
        driver.cuDevicePrimaryCtxRelease_v2(device)
    return status
