"""PATH and --model-repository, which may be URLs or archives."""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from inferlane.storage.location import is_url, without_secrets

_log = logging.getLogger(__name__)


class Source(click.Path):
    def __init__(self) -> None:
        super().__init__(exists=True)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if is_url(os.fspath(value)) else super().convert(value, param, ctx)

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        """Paths are separated by colons, which a URL has."""
        return rv.split() if "://" in rv else super().split_envvar_value(rv)


@contextlib.contextmanager
def local_paths(
    sources: Sequence[str], downloads: Path | None, *, is_polled: bool
) -> Iterator[tuple[Path, ...]]:
    """Raises StartupError."""
    from inferlane.storage.fetch import fetch, is_in_place

    with contextlib.ExitStack() as holds:
        # Until the server has its own handlers. A container's first process has no default ones.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: sys.exit(0))
        for source in sources:
            if is_polled and not is_in_place(source):
                _log.warning("%s is fetched once; polling sees no change", without_secrets(source))
        yield tuple(fetch(source, downloads, holds) for source in dict.fromkeys(sources))
