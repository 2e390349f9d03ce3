"""Reads off a model's files which packages it will import, for a spare worker to do first."""

import ast
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from inferlane.core.spec import ModelSpec

_OF_BACKEND = {"pytorch": ["torch"], "onnxruntime": ["onnxruntime"]}
_QUICK = {*sys.stdlib_module_names, "numpy", "inferlane", "triton_python_backend_utils"}
# A package that is imported after one of these may come out differently.
_PREPARES = re.compile(
    rb"environ\s*(\[[^]]*\]\s*=(?!=)|\|=|\.(setdefault|update|pop))|putenv|load_dotenv"
    rb"|sys\.path(\.insert|\s*=|\[)|sys\.modules\[|monkey"
)


def heavy_imports(spec: ModelSpec) -> list[str] | None:
    """Each is `module` or `module:name`. None if a file cannot be read as Python."""
    found = list(_OF_BACKEND.get(spec.backend, ()))
    lazy: list[str] = []
    if spec.file.suffix == ".py":
        try:
            for name, is_at_top in _walk(spec.file, [spec.file.parent, spec.folder], set()):
                if not name:
                    return list(dict.fromkeys(found))
                (found if is_at_top else lazy).append(name)
        except (OSError, SyntaxError, ValueError, RecursionError):
            return None
    return list(dict.fromkeys(found + lazy))


def _walk(file: Path, folders: list[Path], seen: set[Path]) -> Iterator[tuple[str, bool]]:
    """In order, through the model's own modules. An empty name is a line that prepares."""
    seen.add(file)
    source = file.read_bytes()
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
    prepares = _PREPARES.search(source)
    limit = source.count(b"\n", 0, prepares.start()) + 1 if prepares else sys.maxsize
    statements = [n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
    for node in sorted(statements, key=lambda node: node.lineno):
        is_at_top = node in tree.body
        for alias in node.names if node.lineno < limit else ():
            module, name, places = alias.name, "", folders
            if isinstance(node, ast.ImportFrom):
                module, name = node.module or "", alias.name
                places = list(file.parents[node.level - 1 : node.level]) if node.level else folders
            own = list(_own_files([*module.split("."), name], places))
            for other in own:
                if other not in seen:
                    inner = _walk(other, folders, seen)
                    yield from ((found, is_at_top and top) for found, top in inner)
            if not own and places is folders and module.partition(".")[0] not in _QUICK:
                yield (f"{module}:{name}" if name else module), is_at_top
    if prepares:
        yield "", True


def _own_files(parts: list[str], folders: list[Path]) -> Iterator[Path]:
    for path in folders:
        for part in filter(None, parts):
            path = path / part
            yield from (f for f in (path / "__init__.py", Path(f"{path}.py")) if f.is_file())
