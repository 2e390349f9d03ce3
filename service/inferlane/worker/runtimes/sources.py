"""Makes a reload see an edit that Python's bytecode cache would miss.

The cache goes by size and whole seconds, so it misses a quick edit that keeps the size.
"""

import os
import sys
from collections.abc import Mapping
from importlib import invalidate_caches, machinery, util
from pathlib import Path
from types import ModuleType
from typing import Any

_STANDARD_LIBRARY = Path(os.__file__).parent
_folders: set[Path] = set()


class ExactLoader(machinery.SourceFileLoader):
    def path_stats(self, path: str) -> Mapping[str, Any]:
        status = os.stat(path)
        return {"mtime": status.st_ctime_ns % (1 << 32), "size": status.st_size}


def import_exactly_from(folder: Path) -> None:
    _folders.add(folder.absolute())
    if _finder_for not in sys.path_hooks:
        sys.path_hooks.insert(0, _finder_for)
    invalidate_caches()


def import_file(loader: ExactLoader) -> ModuleType:
    spec = util.spec_from_file_location(loader.name, loader.path, loader=loader)
    assert spec is not None
    module = sys.modules[loader.name] = util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _finder_for(entry: str) -> machinery.FileFinder:
    path = Path(entry).absolute()
    # The model's own environment may be inside its folder, with bytecode that is worth keeping.
    is_installed = "site-packages" in path.parts or path.is_relative_to(_STANDARD_LIBRARY)
    is_ours = any(map(path.is_relative_to, _folders)) and not is_installed
    if not (is_ours and path.is_dir()):
        raise ImportError("not a model's folder", path=entry)
    return machinery.FileFinder(
        entry,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (ExactLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )
