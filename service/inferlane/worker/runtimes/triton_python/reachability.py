"""Looks for objects among those that live threads and asyncio tasks refer to.

The search is bounded, so it can miss an object. Its result may only be used to spare a request.
"""

import gc
import os
import sys
import traceback
from collections import deque
from collections.abc import Iterator
from types import TracebackType
from typing import Any, TypeVar

from inferlane.worker.runtimes.failures import OUR_CODE

T = TypeVar("T")

_MAX_OBJECTS = 200_000
_MAX_ITEMS = 20_000  # of one container; a model accepts fewer requests than this
_LIBRARIES = (os.path.dirname(os.__file__), OUR_CODE)


def out_of_reach(objects: set[T]) -> set[T]:
    """Those that were not found. The search goes breadth first from every thread's variables."""
    if not objects:
        return objects
    missing = {id(each): each for each in objects}
    queue = deque(_variables_of_threads())
    seen: set[int] = set()
    while queue and missing:
        value = queue.popleft()
        missing.pop(id(value), None)
        if id(value) not in seen and len(seen) + len(queue) < _MAX_OBJECTS:
            seen.add(id(value))
            queue.extend(filter(gc.is_tracked, _referents(value)))
    return set(missing.values())


def _variables_of_threads() -> Iterator[object]:
    for top in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(top):
            if not frame.f_code.co_filename.startswith(OUR_CODE):
                yield from list(frame.f_locals.values())
                yield from map(frame.f_globals.get, frame.f_code.co_names)


def _referents(value: Any) -> list[object]:
    kind = type(value)  # `isinstance` could run a proxy's code
    # The server's objects lead to every model, and a traceback to code that no longer runs.
    if str(kind.__module__).startswith("inferlane.") or kind is TracebackType:
        return []
    if kind in (list, tuple, set, dict, deque) and len(value) > _MAX_ITEMS:
        return []
    if kind is dict and "__spec__" in value:  # a module's globals
        file = str(value.get("__file__") or OUR_CODE)
        if file.startswith(_LIBRARIES) or "-packages" in file:
            return []
    asyncio: Any = sys.modules.get("asyncio")
    if hasattr(asyncio, "all_tasks") and issubclass(kind, asyncio.AbstractEventLoop):
        return [*asyncio.all_tasks(value), *gc.get_referents(value)]
    return gc.get_referents(value)
