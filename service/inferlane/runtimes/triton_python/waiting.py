"""Tells whether `execute` waits for another thread, whose BLS calls then block the instance."""

import sys
import threading
import time
from concurrent.futures import _base, thread
from types import FrameType

_FILES = (threading.__file__, _base.__file__, thread.__file__)
_STARTING = ("start", "submit")
_AWAITING_POOL = ("result", "exception", "wait", "as_completed")
_MAX_LOOKS = 20


def is_awaited_by(ident: int) -> bool:
    """Only by `join` or through a future. Other waits do not say what they are for."""
    me = threading.current_thread()
    for _ in range(_MAX_LOOKS):
        frames = _library_frames(sys._current_frames().get(ident))
        if not any(frame.f_code.co_name in _STARTING for frame in frames):
            break
        time.sleep(5e-5)  # it has just started this thread, and has yet to say what comes next
    is_pooled = me in thread._threads_queues
    for frame in frames:
        name, is_of_futures = frame.f_code.co_name, frame.f_code.co_filename != _FILES[0]
        if is_pooled and is_of_futures and name in (*_AWAITING_POOL, "shutdown"):
            return True
        if name == "join" and frame.f_locals.get("self") is me:
            return True
    return False


def _library_frames(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame and frame.f_code.co_filename in _FILES:
        frames.append(frame)
        frame = frame.f_back
    return frames
