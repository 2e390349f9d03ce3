"""Imports a `model.py` with the module names and search path that Triton gives it."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from inferlane.runtimes.sources import ExactLoader, import_exactly_from


def import_model(file: Path, version_folder: Path) -> ModuleType:
    """Import `<version>/model.py` as `<version>.model`, in a process of its own."""
    import_exactly_from(version_folder.parent)
    # Last, so that installed packages win. Triton's models can import from the working folder too.
    sys.path += [str(version_folder), str(version_folder.parent), ""]
    package = file.parent.name
    spec = importlib.machinery.PathFinder.find_spec(package, [str(file.parent.parent)])
    assert spec is not None  # the folder exists
    _execute(spec)
    name = f"{package}.{file.stem}"
    if name in sys.modules:  # the package's __init__.py imported it
        return sys.modules[name]
    loader = ExactLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    return _execute(spec)


def _execute(spec: importlib.machinery.ModuleSpec) -> ModuleType:
    if spec.loader is None and spec.submodule_search_locations is not None:
        # A namespace package would search sys.path again, and might find another folder.
        spec.submodule_search_locations = list(spec.submodule_search_locations)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if spec.loader:
        spec.loader.exec_module(module)
    return module
