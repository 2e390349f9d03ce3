"""Checks a model's Python or JSON file without running it."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from inferlane.cli.checking.findings import Finding, Severity
from inferlane.core import lfs
from inferlane.core.spec import PYTHON, TRANSFORMERS, ModelSpec


def read(file: Path) -> str:
    return file.read_text(errors="replace") if file.suffix == ".py" and file.is_file() else ""


def check_files(model: str, spec: ModelSpec) -> Iterator[Finding]:
    if not (spec.backend and (file := spec.file).is_file()):
        return
    if not spec.runs_backend_script:  # as the operator spelled it
        file = spec.folder / file.relative_to(spec.folder.absolute())

    def error(problem: str, line: int | None = None, detail: str = "") -> Finding:
        return Finding(model, Severity.ERROR, str(file), line, problem, detail)

    if lfs.is_pointer_file(str(file)):
        yield error(lfs.complaint("this"))
    elif spec.backend == TRANSFORMERS:
        try:
            json.loads(file.read_bytes())
        except (ValueError, RecursionError) as mistake:
            yield error(f"it is not JSON: {mistake}", getattr(mistake, "lineno", None))
    elif file.suffix == ".py" and not spec.environment:  # which may have a newer Python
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
