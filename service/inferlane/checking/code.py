"""What can be told of a model's Python without running it."""

import ast
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from inferlane.checking.findings import Finding, Severity
from inferlane.core import lfs
from inferlane.core.spec import PYTHON, ModelSpec


def read(file: Path) -> str:
    return file.read_text(errors="replace") if file.suffix == ".py" and file.is_file() else ""


def check_files(model: str, spec: ModelSpec) -> Iterator[Finding]:
    file = spec.folder / spec.file.relative_to(spec.folder.absolute()) if spec.backend else None
    if file is None or not file.is_file():
        return

    def error(problem: str, line: int | None = None, detail: str = "") -> Finding:
        return Finding(model, Severity.ERROR, str(file), line, problem, detail)

    if lfs.is_pointer_file(str(file)):
        yield error(lfs.complaint("this"))
    elif file.suffix == ".py" and not spec.environment:  # whose Python may be a later one
        try:
            with warnings.catch_warnings(action="ignore"):
                ast.parse(file.read_bytes())
        except SyntaxError as mistake:
            yield error(mistake.msg, mistake.lineno, (mistake.text or "").strip()[:200])
        except (ValueError, RecursionError) as mistake:
            yield error(str(mistake))
        else:
            if spec.backend == PYTHON and not re.search(r"TritonPythonModel|import \*", read(file)):
                yield error("it defines no class named TritonPythonModel")
