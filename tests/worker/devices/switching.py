"""Has a worker import its source with a switch on each guard. `guards.Switches` works them.

The switches are two bytes for each guard, in a file that the test and every worker map.
"""

import ast
import json
import mmap
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader

VARIABLE = "GUARD_SWITCHES"
REMOVED, REACHED = 0, 1


def span(node):
    return (node.lineno, node.col_offset, node.end_lineno, node.end_col_offset)


def install():
    settings = json.loads(os.environ[VARIABLE])
    sys.meta_path.insert(0, _Finder(settings["file"], settings["sites"]))


class _Finder:
    def __init__(self, file, sites):
        with open(file, "r+b") as stream:
            self._flags = mmap.mmap(stream.fileno(), 0)
        self._numbers = {}
        for number, (path, place) in enumerate(sites):
            self._numbers.setdefault(path, {})[tuple(place)] = number

    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name.startswith("inferlane.worker.") else None
        if spec and spec.origin in self._numbers:
            spec.loader = _SwitchedLoader(spec, self._numbers[spec.origin], self._is_kept)
        elif name == "inferlane.worker.devices.cuda":
            spec.loader = _UnhelpfulLoader(name, spec.origin)
        return spec

    def _is_kept(self, number):
        self._flags[2 * number + REACHED] = 1
        return not self._flags[2 * number + REMOVED]


class _UnhelpfulLoader(SourceFileLoader):
    def exec_module(self, module):
        from tests.worker.devices import unhelpful_cuda

        super().exec_module(module)
        unhelpful_cuda.install(module)


class _SwitchedLoader(SourceFileLoader):
    def __init__(self, spec, numbers, is_kept):
        super().__init__(spec.name, spec.origin)
        self._numbers = numbers
        self._is_kept = is_kept

    def exec_module(self, module):
        tree = _AddSwitches(self._numbers).visit(ast.parse(self.get_data(self.path)))
        module.__is_kept__ = self._is_kept
        exec(compile(ast.fix_missing_locations(tree), self.path, "exec"), vars(module))


class _AddSwitches(ast.NodeTransformer):
    """Turns a guard's `call` into `call if __is_kept__(number) else None`."""

    def __init__(self, numbers):
        self._numbers = numbers

    def visit_Call(self, call):
        self.generic_visit(call)
        if (number := self._numbers.get(span(call))) is None:
            return call
        test = ast.Call(ast.Name("__is_kept__", ast.Load()), [ast.Constant(number)], [])
        return ast.copy_location(ast.IfExp(test, call, ast.Constant(None)), call)
