"""Keeps the models of a worker group in one environment, since they share an interpreter."""

import os
from collections.abc import Iterable

from inferlane.core.errors import ConfigError
from inferlane.server.repository.config import files, settings
from inferlane.server.repository.discovery.source import Source
from inferlane.server.repository.lifecycle.entry import Entry


def check_group(entry: Entry, source: Source, entries: Iterable[Entry]) -> None:
    """Raises LoadError if another model of its group is served or loading in another one."""
    if not (group := _group(source)):
        return
    ours = _environment(source)
    for other in entries:
        for theirs in (other.current and other.current.source, other.starting):
            if other is entry or not theirs or _group(theirs) != group:
                continue
            if (environment := _environment(theirs)) != ours:
                problem = ConfigError(
                    f"the models of worker group '{group}' share a process, so they need the same "
                    f"{files.ENVIRONMENT}; this one has {ours}, and '{other.name}' has "
                    f"{environment}",
                    *("parameters", settings.WORKER_GROUP),
                )
                raise source.file.locate(problem)


def _group(source: Source) -> str:
    return "" if source.members else settings.text(source.config, settings.WORKER_GROUP)


def _environment(source: Source) -> str:
    path = files.environment(settings.text(source.config, files.ENVIRONMENT), source.folder)
    return os.path.realpath(path) if path else "none"
