"""Replaces itself with the package of its name, from where the server is installed."""

import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path

_spec = PathFinder.find_spec(__name__, [str(Path(__file__).parents[3])])
assert _spec is not None
assert _spec.loader is not None
sys.modules[__name__] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
