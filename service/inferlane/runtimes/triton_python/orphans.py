"""Fails the requests whose thread, future or task raised, even if their senders are kept alive."""

import functools
import gc
import logging
import sys
import threading
import traceback

from inferlane.core.errors import Code, InferenceError, describe
from inferlane.runtimes.failures import model_traceback
from inferlane.runtimes.triton_python.sender import Sender


@functools.cache
def watch_threads() -> None:
    report = threading.excepthook

    def hook(death: threading.ExceptHookArgs) -> None:
        report(death)
        _fail_senders(death.exc_value, is_logged=True)

    threading.excepthook = hook


def collect() -> None:
    gc.collect()
    modules = [
        sys.modules[name] for name in ("concurrent.futures", "asyncio") if name in sys.modules
    ]
    if futures := tuple(module.Future for module in modules):
        for future in gc.get_objects():
            # An asyncio future notes whether anybody has asked for its exception.
            if issubclass(type(future), futures) and getattr(future, "_log_traceback", True):
                error = getattr(future, "_exception", None)
                if not _was_raised_again(error):  # or else the model has seen to it
                    _fail_senders(error, is_logged=False)


def _was_raised_again(error: BaseException | None) -> bool:
    frames = traceback.walk_tb(getattr(error, "__traceback__", None))
    return any(frame.f_code.co_name == "__get_result" for frame, _ in frames)


def _fail_senders(error: BaseException | None, *, is_logged: bool) -> None:
    """Those among the variables of the code that raised."""
    if not isinstance(error, Exception):
        return
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for sender in list(frame.f_locals.values()):
            if type(sender) is Sender and sender._origin.decoupled and not sender._ended:
                if not is_logged:
                    sender._origin.log(logging.ERROR, model_traceback(error))
                message = (
                    f"a thread or task of model '{sender._origin.instance}' raised without "
                    f"sending the FINAL flag: {describe(error)}"
                )
                sender._fail(InferenceError(Code.INTERNAL, message))
