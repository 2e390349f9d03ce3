"""Ends a request whose sender the model will never use again, although it has not been freed.

A sender that is freed ends its own request. Two things can keep a lost one alive:

- A garbage cycle. Collecting the young generations frees a new one, at a cost that the heap's size
  does not change. An old one needs a full collection, which is made only while the heap is small.
- The model itself, after the thread, future or task that had the sender raised. If nobody
  retrieves that exception, a clock starts, and any use of the sender stops it. When it runs out
  the request fails, unless a live thread or task can still reach the sender.
"""

import contextlib
import functools
import gc
import itertools
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from inferlane.core.redaction import public
from inferlane.worker.runtimes.failures import model_traceback
from inferlane.worker.runtimes.triton_python.reachability import out_of_reach
from inferlane.worker.runtimes.triton_python.sender import Crash, Sender
from triton_python_backend_utils import InferenceRequest

_TICK_SECONDS = 0.5
_TICKS_BETWEEN_FULL_COLLECTIONS = 8
_SMALL_HEAP_BLOCKS = 400_000  # a full collection then takes some tens of milliseconds

_open: set[weakref.ref[Sender]] = set()
_any_open = threading.Event()
_retrieved: weakref.WeakSet[Future[Any]] = weakref.WeakSet()
_failed_tasks: weakref.WeakSet[Any] = weakref.WeakSet()


def watch(sender: Sender) -> None:
    """Call it for a request that is still open when `execute` returns."""
    _open.add(weakref.ref(sender, _open.discard))
    if not _any_open.is_set():
        _any_open.set()
        _start_thread()


@functools.cache
def watch_exceptions() -> None:
    """Hear of exceptions in threads and futures. Futures have no hook, so they are wrapped."""
    excepthook, set_exception = threading.excepthook, Future.set_exception

    def on_thread_error(arguments: threading.ExceptHookArgs) -> None:
        excepthook(arguments)
        _start_clocks(arguments.exc_value, lambda: False)

    def on_future_error(future: Future[Any], exception: BaseException | None) -> None:
        reference = weakref.ref(future)
        _start_clocks(exception, lambda: reference() is None or reference() in _retrieved)
        set_exception(future, exception)

    threading.excepthook = on_thread_error
    setattr(Future, "set_exception", on_future_error)  # noqa: B010 (mypy forbids assigning it)
    for name in ("result", "exception"):
        setattr(Future, name, _noting_retrieval(getattr(Future, name)))


def _noting_retrieval(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def retrieve(future: Future[Any], timeout: float | None = None) -> Any:
        try:
            return method(future, timeout)
        finally:
            if future._exception is not None:
                _retrieved.add(future)
            del future  # or its exception's traceback would hold it in a cycle

    return retrieve


def _start_clocks(error: BaseException | None, was_retrieved: Callable[[], bool]) -> None:
    """For each sender among the variables of the code that raised."""
    if not isinstance(error, Exception):
        return
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for value in list(frame.f_locals.values()):
            sender = value._sender if type(value) is InferenceRequest else value
            if type(sender) is Sender and sender.is_streaming:
                details = model_traceback(error)
                sender.crash = Crash(public(error), details, time.monotonic(), was_retrieved)


@functools.cache
def _start_thread() -> None:
    threading.Thread(target=_run, name="inferlane lost senders", daemon=True).start()


def _run() -> None:
    earlier: set[weakref.ref[Sender]] = set()
    for tick in itertools.count(1):
        _any_open.wait()
        time.sleep(_TICK_SECONDS)
        _any_open.clear()
        if not earlier.isdisjoint(_open):  # some request has been open for a whole tick
            is_due = tick % _TICKS_BETWEEN_FULL_COLLECTIONS == 0
            gc.collect(2 if is_due and sys.getallocatedblocks() < _SMALL_HEAP_BLOCKS else 1)
            _find_failed_tasks()
        _fail_lost_senders()
        if earlier := _open.copy():
            _any_open.set()


def _find_failed_tasks() -> None:
    """asyncio has no hook for this, and its public list leaves out the tasks that are done."""
    module = sys.modules.get("asyncio.tasks")
    tasks = getattr(module, "_scheduled_tasks", None) or getattr(module, "_all_tasks", ())
    with contextlib.suppress(RuntimeError):  # a loop has just added one; the next tick tries again
        for task in list(tasks):
            if not _is_settled(reference := weakref.ref(task)) and task not in _failed_tasks:
                _failed_tasks.add(task)
                _start_clocks(task._exception, functools.partial(_is_settled, reference))


def _is_settled(task: weakref.ref[Any]) -> bool:
    """asyncio keeps this flag set from a task's failure until its exception is retrieved."""
    return not getattr(task(), "_log_traceback", False)


def _fail_lost_senders() -> None:
    overdue = []
    for reference in _open.copy():
        if (sender := reference()) is None or sender.ended:
            _open.discard(reference)
        elif sender.is_overdue():
            overdue.append(sender)
    # Twice, because a sender that passes from one thread to another can slip past one search.
    lost = out_of_reach(out_of_reach(set(overdue)))
    for sender in overdue:
        if sender in lost:
            sender.fail_if_overdue()
        elif crash := sender.crash:
            crash.since = time.monotonic()
