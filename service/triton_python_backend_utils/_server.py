"""What a model can ask of the server, apart from calling another model."""

import logging
from enum import IntEnum

from triton_python_backend_utils import _host
from triton_python_backend_utils._errors import as_text


class _LogLevel(IntEnum):
    INFO = 0
    WARNING = 1
    ERROR = 2
    VERBOSE = 3


_PYTHON_LEVELS = (logging.INFO, logging.WARNING, logging.ERROR, logging.DEBUG)


class Logger:
    """Writes to the server's log or, with no server, to Python's `logging`."""

    LogLevel = _LogLevel
    INFO = _LogLevel.INFO
    WARNING = _LogLevel.WARNING
    ERROR = _LogLevel.ERROR
    VERBOSE = _LogLevel.VERBOSE

    @staticmethod
    def log(message: str, level: _LogLevel = _LogLevel.INFO) -> None:
        text = as_text("message", message)
        if not isinstance(level, _LogLevel):
            raise TypeError(f"level must be a constant such as Logger.INFO, got {level!r}")
        if host := _host.find():
            host.log(_PYTHON_LEVELS[level], text)
        else:
            logging.getLogger("triton_python_backend_utils").log(_PYTHON_LEVELS[level], text)

    @staticmethod
    def log_info(message: str) -> None:
        Logger.log(message, Logger.INFO)

    @staticmethod
    def log_warn(message: str) -> None:
        Logger.log(message, Logger.WARNING)

    @staticmethod
    def log_error(message: str) -> None:
        Logger.log(message, Logger.ERROR)

    @staticmethod
    def log_verbose(message: str) -> None:
        Logger.log(message, Logger.VERBOSE)


def get_model_dir() -> str:
    """The folder of the version that is running."""
    return _host.require("get_model_dir()").model_dir


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    name, version = as_text("model_name", model_name), as_text("model_version", model_version)
    return _host.require("is_model_ready()").is_model_ready(name, version)


def load_model(model_name: str, config: str = "", files: dict[str, bytes] | None = None) -> None:
    """Returns once the model is loaded. The control mode must be `explicit` or `on-demand`.

    `config` is JSON, and the keys of `files` read like "file:1/model.py".
    """
    name, config = as_text("model_name", model_name), as_text("config", config)
    contents = {as_text("a file's name", k): _as_bytes(v) for k, v in (files or {}).items()}
    with _host.refusals():
        _host.require("load_model()").load_model(name, config, contents)


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    """Returns before the model's `finalize` has run. It needs the same control modes."""
    name = as_text("model_name", model_name)
    with _host.refusals():
        _host.require("unload_model()").unload_model(name, bool(unload_dependents))


def _as_bytes(content: bytes | str) -> bytes:
    return content.encode() if isinstance(content, str) else bytes(memoryview(content))
