"""Whether workers may pass device tensors to each other."""

import logging
import os
from collections.abc import Callable

_log = logging.getLogger("inferlane")


class IpcAvailability:
    """It is on until a worker finds that it does not work."""

    def __init__(self) -> None:
        self.is_on = True
        self.fd: int | None = None  # of the file in which each exporter holds a lock
        try:
            self.fd = os.memfd_create("inferlane-exporters")
        except (AttributeError, OSError) as error:
            self.fail(str(error))

    def fail(self, reason: str) -> None:
        if self.is_on:
            self.is_on = False
            _log.warning(
                "CUDA IPC is not available (%s), so tensors pass between workers through the host",
                reason,
            )

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.fd is not None:
            close(self.fd)
