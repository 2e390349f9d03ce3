"""PATH and --model-repository, which may be URLs or archives."""

import contextlib
import logging
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from inferlane.server.repository.storage.location import is_url, without_secrets

_HUB_NAME = re.compile(r"[\w-]+/[\w.-]+")

_log = logging.getLogger(__name__)


class PathOrUrl(click.Path):
    def __init__(self) -> None:
        super().__init__(exists=True)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if is_url(text := os.fspath(value)):
            return value
        if _HUB_NAME.fullmatch(text) and not os.path.lexists(os.path.dirname(text)):
            advice = f"For a model on the Hugging Face Hub, give hf://{text}"
            self.fail(f"Path '{text}' does not exist. {advice}", param, ctx)
        return super().convert(value, param, ctx)

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        """Colons separate paths, but a URL contains one, so URLs are separated by spaces."""
        return rv.split() if "://" in rv else super().split_envvar_value(rv)


@contextlib.contextmanager
def local_paths(
    sources: Sequence[str], downloads: Path | None, *, is_polled: bool
) -> Iterator[dict[str, Path]]:
    """The path of each source. Raises StartupError."""
    from inferlane.server.repository.storage.fetch import fetch, is_in_place

    with contextlib.ExitStack() as in_use:
        # Lets a signal stop a download: PID 1 in a container has no default handlers.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: sys.exit(0))
        for source in sources:
            if is_polled and not is_in_place(source):
                _log.warning("%s is fetched once; polling sees no change", without_secrets(source))
        yield {source: fetch(source, downloads, in_use) for source in dict.fromkeys(sources)}
