"""Finds from a model's files what its load will bring in, before any of it is loaded."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

from inferlane.core.errors import LoadError
from inferlane.server.repository.config.backends import ENSEMBLE, is_ensemble
from inferlane.server.repository.config.file import ConfigFile
from inferlane.server.repository.discovery.fingerprint import file_sizes
from inferlane.server.repository.on_demand.room import Size

_QUOTED = re.compile(r"""["']([^"'\s]+)["']""")
_MAX_SOURCE_BYTES = 1 << 20


def read_needs(name: str, folders: Mapping[str, list[Path]], config_name: str) -> dict[str, Size]:
    """The model itself, or each model inside an ensemble, with the size of its files.

    An ensemble has no worker, so it takes no room. Mistakes are left for the load to report.
    """
    needs: dict[str, Size] = {}
    seen, unread = set(), [name]
    while unread:
        if (name := unread.pop()) in seen or name not in folders:
            continue
        seen.add(name)
        text = ""
        with contextlib.suppress(LoadError):
            file = ConfigFile.read(folders[name][0], config_name)
            text = file.text
            if ENSEMBLE in text and is_ensemble(config := file.parse()):  # parsing is slow
                unread += [step.model_name for step in config.ensemble_scheduling.step]
                continue
        files = file_sizes(folders[name])
        code = "".join(_source(path, size) for path, size in files.items())
        # This is a guess. A model that gets past it is known once it has made a call.
        names = set(_QUOTED.findall(code + text)) - {name} if "InferenceRequest(" in code else ()
        needs[name] = Size(sum(files.values()), any(other in folders for other in names))
    # While one member waits for a call, its ensemble keeps the others loaded.
    any_calls = any(size.calls_models for size in needs.values())
    return {name: size._replace(calls_models=any_calls) for name, size in needs.items()}


def _source(path: str, size: int) -> str:
    with contextlib.suppress(OSError):
        if path.endswith(".py") and size < _MAX_SOURCE_BYTES:
            return Path(path).read_text(errors="replace")
    return ""
