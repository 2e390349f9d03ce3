"""Imports a `model.py` with the module names and search path that Triton gives it."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from inferlane.worker.runtimes.sources import ExactLoader, import_exactly_from, import_file


def import_backend_script(file: Path) -> ModuleType:
    """Import it as `model`. Its own folder is searched for modules, and the model's are not."""
    import_exactly_from(file.parent)
    sys.path.append(str(file.parent))
    return import_file(ExactLoader(file.stem, str(file)))


def import_model(file: Path, version_folder: Path) -> ModuleType:
    """Import `<version>/model.py` as `<version>.model`, in a process of its own."""
    import_exactly_from(version_folder.parent)
    # Last, so that installed packages win. Triton's models can import from the working folder too.
    sys.path += [str(version_folder), str(version_folder.parent), ""]
    package = file.parent.name
    spec = importlib.machinery.PathFinder.find_spec(package, [str(file.parent.parent)])
    assert spec is not None  # the folder exists
    if spec.loader is None and spec.submodule_search_locations is not None:
        # A namespace package would search sys.path again, and might find another folder.
        spec.submodule_search_locations = list(spec.submodule_search_locations)
    module = sys.modules[package] = importlib.util.module_from_spec(spec)
    if spec.loader:
        spec.loader.exec_module(module)
    name = f"{package}.{file.stem}"
    if name in sys.modules:  # the package's __init__.py imported it
        return sys.modules[name]
    return import_file(ExactLoader(name, str(file)))
