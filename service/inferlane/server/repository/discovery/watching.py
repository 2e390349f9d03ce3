"""Wakes the poller as soon as a file is saved."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path

import watchfiles

from inferlane.core.errors import describe

_log = logging.getLogger("inferlane")


async def watch(paths: Sequence[Path], saved: asyncio.Event) -> None:
    """Only a hint: the poller decides what has changed, and also finds what this misses."""
    # A lone script's folder may be a home directory.
    is_deep = not any(path.is_file() for path in paths)
    folders = [path.parent if path.is_file() else path for path in paths]
    changes = watchfiles.awatch(
        *folders, debounce=200, step=20, recursive=is_deep, ignore_permission_denied=True
    )
    try:
        async for _ in changes:
            saved.set()
    except (OSError, RuntimeError) as error:  # such as the limit on inotify's watches
        _log.warning("changes will be noticed a little later: %s", describe(error))
