"""What a model can ask of the server, apart from calling another model."""

import logging
from enum import IntEnum

from triton_python_backend_utils import _host
from triton_python_backend_utils._errors import TritonModelException, as_text

_NO_MODEL_CONTROL = "explicit model load / unload is not allowed if polling is enabled"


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
    """Refused, as on Triton in model control mode `none`, the only mode there is."""
    raise TritonModelException(f"cannot load {model_name!r}: {_NO_MODEL_CONTROL}")


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    """Refused, as on Triton in model control mode `none`, the only mode there is."""
    raise TritonModelException(f"cannot unload {model_name!r}: {_NO_MODEL_CONTROL}")
