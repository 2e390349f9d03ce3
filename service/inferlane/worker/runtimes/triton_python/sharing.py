"""Tells apart the Python models of one worker, for the threads they start and what they print."""

import logging
import sys
import threading
from typing import Any, TextIO, cast

from inferlane.worker.runtimes import namespaces
from triton_python_backend_utils import _host


def tell_models_apart(labels_output: bool) -> None:
    _host.fallback = _host_of_caller
    if labels_output and not isinstance(sys.stdout, _LabelledOutput):
        sys.stdout = cast(TextIO, _LabelledOutput(sys.stdout))
        sys.stderr = cast(TextIO, _LabelledOutput(sys.stderr))


def _host_of_caller() -> _host.Host | None:
    namespace = namespaces.of_caller()
    return cast("_host.Host | None", namespace and namespace.owner)


class _LabelledOutput:
    """Logs each printed line under its model's name. Other output gets the group's name."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._partial = threading.local()

    def write(self, text: str) -> int:
        if (host := _host.find()) is None:
            return self._stream.write(text)
        lines, _, self._partial.text = (getattr(self._partial, "text", "") + text).rpartition("\n")
        if lines:
            host.log(logging.INFO, lines)
        return len(text)

    def flush(self) -> None:
        if getattr(self._partial, "text", ""):
            self.write("\n")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
