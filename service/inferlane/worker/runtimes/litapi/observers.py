"""A script's callbacks and loggers. Neither can fail a request."""

import logging
import queue
import threading
from collections.abc import Callable
from typing import Any

from inferlane.worker.runtimes.failures import model_traceback
from inferlane.worker.runtimes.litapi.capture import CapturedApi

_MAX_UNLOGGED = 10_000


class Observers:
    def __init__(self, captured: CapturedApi, log: Callable[[int, str], None]) -> None:
        self._captured = captured
        self._log = log
        self._callbacks = captured.listed("callbacks")
        self._entries: queue.Queue[tuple[Any, Any]] = queue.Queue(_MAX_UNLOGGED)

    def start(self) -> None:
        if self._captured.listed("loggers"):
            self._captured.api.set_logger_queue(self._entries)
            threading.Thread(target=self._process, name="loggers", daemon=True).start()
        self.of_server("on_server_start")

    def stop(self) -> None:
        self.of_server("on_server_end")
        self._entries.join()

    def of_api(self, event: str) -> None:
        for callback in self._callbacks:
            self._call(callback, event, lit_api=self._captured.api)

    def of_server(self, event: str, **more: Any) -> None:
        for callback in self._callbacks:
            self._call(callback, event, litserver=self._captured.server, **more)

    def _process(self) -> None:
        while True:
            entry = self._entries.get()
            for logger in self._captured.listed("loggers"):
                self._call(logger, "process", *entry)
            self._entries.task_done()

    def _call(self, observer: Any, method: str, *arguments: Any, **options: Any) -> None:
        try:
            if hasattr(observer, method):
                getattr(observer, method)(*arguments, **options)
        except Exception as error:
            name = f"{type(observer).__name__}.{method}"
            self._log(logging.ERROR, f"{name} failed:\n{model_traceback(error)}")
