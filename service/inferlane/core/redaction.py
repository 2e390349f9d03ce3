"""Keeps the server's tracebacks and folders out of what clients are told."""

import functools
import os
import re

from inferlane.core.errors import describe

# Up to the line that names the exception. TorchScript's errors have such parts in their text.
_TRACEBACK = re.compile(
    r"^(?:[^\n]{0,40}Traceback[^\n]{0,60}\(most recent call last\):|  File \"[^\n]*\", line \d+)"
    r".*?(?:^(?=[\w.]+(?:: |$))|\Z)",
    re.MULTILINE | re.DOTALL,
)


def public(error: BaseException) -> str:
    """An exception as a client may see it."""
    return redacted(describe(error))


def redacted(text: str) -> str:
    """Without tracebacks, and with each absolute path cut down to its last part."""
    return _folders().sub(".../", _TRACEBACK.sub("", text)).rstrip()


@functools.cache
def _folders() -> re.Pattern[str]:
    """A path starts with one of this machine's top folders, which a URL's seldom does."""
    try:
        tops = "|".join(map(re.escape, os.listdir("/")))
    except OSError:
        tops = r"[\w.-]+"
    quoted = rf"(?<=['\"])/(?:{tops})/(?:[^'\"/\n]{{1,255}}/){{0,64}}"  # which may have spaces
    bare = rf"(?<![\w./~-])/(?:{tops})/(?:[^\s'\"/]{{1,255}}/){{0,64}}"
    return re.compile(f"{quoted}|{bare}")
