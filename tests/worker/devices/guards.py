"""Finds every wait and lifetime guard in the worker's source, and switches them in live workers.

A guard is a call of a method in `METHODS`, anywhere under worker/. The files named cuda*.py are
left out, since they only forward such calls. So are waits for other threads.

To cover new guards, add a file scenarios_NAME.py beside this one. It gets a server of its own.

    def build(rig): ...      adds its models
    CHECKS = {name: check}   `check(server, client)` returns something true if an answer is wrong
    FLAGS = (...)            optional: flags for the server
    SIMULATION = {...}       optional: settings for the simulated device
    METHODS = (...)          optional: further methods whose calls are guards
"""

import ast
import contextlib
import importlib
import json
import mmap
import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import inferlane
from tests.worker.devices import switching

HERE = Path(__file__).parent
SOURCE = Path(inferlane.__file__).parent / "worker"
SUITES = [
    importlib.import_module(f"tests.worker.devices.{path.stem}")
    for path in sorted(HERE.glob("scenarios*.py"))
]
METHODS = {"wait", "synchronize", "hold", "wait_event", "wait_stream", "record_stream"}.union(
    *(getattr(suite, "METHODS", ()) for suite in SUITES)
)


class Site(NamedTuple):
    file: str
    span: tuple[int, ...]


def find(source=SOURCE):
    """Each guard's site, by a name such as devices.transfers.gather.hold."""
    sites, seen = {}, Counter()
    for path in sorted(source.rglob("*.py")):
        if path.name.startswith("cuda"):
            continue
        tree = ast.parse(path.read_text())
        module = ".".join(path.relative_to(source).with_suffix("").parts)
        for function, call in _calls(tree, "", _thread_primitives(tree)):
            name = f"{module}.{function}.{call.func.attr}"
            seen[name] += 1
            name += f"#{seen[name]}" if seen[name] > 1 else ""
            sites[name] = Site(str(path), switching.span(call))
    return sites


def _thread_primitives(tree):
    """The names that the file gives to its conditions, events and barriers."""
    return {
        ast.unparse(target)
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign | ast.AnnAssign)
        and isinstance(node.value, ast.Call)
        and ast.unparse(node.value.func).startswith("threading.")
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
    }


def _calls(parent, function, primitives):
    for node in ast.iter_child_nodes(parent):
        if (
            isinstance(node, ast.Call)
            and getattr(node.func, "attr", None) in METHODS
            and not isinstance(parent, ast.Await)
            and ast.unparse(node.func.value) not in primitives
        ):
            yield function, node
        is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        yield from _calls(node, node.name if is_function else function, primitives)


class Switches:
    """The test's end of `switching`. It acts on servers started with `environment`."""

    def __init__(self, folder):
        sites = find()
        self._names = list(sites)
        file = folder / "switches"
        file.write_bytes(bytes(2 * len(sites)))
        with file.open("r+b") as stream:
            self._flags = mmap.mmap(stream.fileno(), 0)
        path = filter(None, [str(HERE / "startup"), os.environ.get("PYTHONPATH")])
        self.environment = {
            "PYTHONPATH": os.pathsep.join(path),
            switching.VARIABLE: json.dumps({"file": str(file), "sites": list(sites.values())}),
        }

    @contextlib.contextmanager
    def without(self, name):
        at = 2 * self._names.index(name) + switching.REMOVED
        self._flags[at] = 1
        try:
            yield
        finally:
            self._flags[at] = 0

    def take_reached(self):
        """The guards that any worker has come to since the last call."""
        flags = self._flags[switching.REACHED :: 2]
        self._flags[switching.REACHED :: 2] = bytes(len(flags))
        return {name for name, reached in zip(self._names, flags, strict=True) if reached}
