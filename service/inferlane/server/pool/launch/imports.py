"""Finds the packages that a model will import, so that they can be imported for it early."""

import ast
import json
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

from inferlane.core.forests import library_for
from inferlane.core.spec import FOREST, ModelSpec

_OF_BACKEND = {
    "pytorch": ["torch"],
    "onnxruntime": ["onnxruntime"],
    "tensorflow": ["tensorflow"],
    # The package imports its parts only when they are named.
    "transformers": ["torch", "transformers:AutoTokenizer", "transformers:PreTrainedModel"],
}
_LIGHT = {*sys.stdlib_module_names, "numpy", "inferlane", "triton_python_backend_utils"}
# These lines can change how later packages import, so nothing after one is imported early.
_CHANGES_IMPORTS = re.compile(
    rb"environ\s*(\[[^]]*\]\s*=(?!=)|\|=|\.(setdefault|update|pop))|putenv|load_dotenv"
    rb"|sys\.path(\.insert|\s*=|\[)|sys\.modules\[|monkey|import unsloth|from unsloth"
)
_parsing = threading.Lock()  # in Python 3.11, two threads that parse at once may raise SystemError


def heavy_imports(spec: ModelSpec) -> list[str] | None:
    """Each is `module` or `module:name`. None if a file cannot be read as Python."""
    found = list(_OF_BACKEND.get(spec.backend, ()))
    if spec.backend == FOREST:
        found.append(library_for(spec.file, json.loads(spec.config_json)))
    lazy: list[str] = []
    if spec.file.suffix == ".py":
        try:
            for name, is_at_top in _walk(spec.file, [spec.file.parent, spec.folder], set()):
                if not name:
                    return list(dict.fromkeys(found))
                (found if is_at_top else lazy).append(name)
        except (OSError, SyntaxError, ValueError, RecursionError, SystemError):
            return None
    return list(dict.fromkeys(found + lazy))


def _walk(file: Path, folders: list[Path], seen: set[Path]) -> Iterator[tuple[str, bool]]:
    """Follows the model's own modules. An empty name marks a `_CHANGES_IMPORTS` line."""
    seen.add(file)
    source = file.read_bytes()
    with _parsing, warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
    prepares = _CHANGES_IMPORTS.search(source)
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
            if not own and places is folders and module.partition(".")[0] not in _LIGHT:
                yield (f"{module}:{name}" if name else module), is_at_top
    if prepares:
        yield "", True


def _own_files(parts: list[str], folders: list[Path]) -> Iterator[Path]:
    for path in folders:
        for part in filter(None, parts):
            path = path / part
            yield from (f for f in (path / "__init__.py", Path(f"{path}.py")) if f.is_file())
