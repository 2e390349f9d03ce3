"""Finds every wait and lifetime guard in the pool's device code, and can switch one off."""

import ast
import functools
import sys
from pathlib import Path

import inferlane

SOURCE = Path(inferlane.__file__).parent
# cuda.py only forwards these calls to torch.
_FILES = [
    *(path for path in sorted(SOURCE.glob("devices/*.py")) if path.name != "cuda.py"),
    *sorted(SOURCE.glob("runtimes/tensors/*.py")),
    SOURCE / "runtimes/onnx/module.py",
]
_GUARDS = ("wait", "synchronize", "hold")


def find():
    """Each guard's name, with its file and line."""
    return {
        f"{path.stem}.{function.name}.{call.func.attr}": (str(path), call.lineno)
        for path in _FILES
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef)
        for call in ast.walk(function)
        if isinstance(call, ast.Call) and getattr(call.func, "attr", None) in _GUARDS
    }


def remove(name, *methods):
    """Make each (class, method name) do nothing when that guard calls it."""
    site = find()[name]

    def skipping(method):
        @functools.wraps(method)
        def call(*arguments):
            caller = sys._getframe(1)
            if (caller.f_code.co_filename, caller.f_lineno) != site:
                method(*arguments)

        return call

    for owner, method in methods:
        setattr(owner, method, skipping(getattr(owner, method)))
