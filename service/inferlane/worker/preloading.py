"""What a spare worker does while it waits for its model."""

import contextlib
import importlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path


def preload(imports: Sequence[str]) -> None:
    """Failures are ignored here, because the model's own import will report them."""
    done = set()
    for entry in imports:
        module, _, name = entry.partition(":")
        package = module.partition(".")[0]
        with contextlib.suppress(Exception, SystemExit):
            if _is_installed(package):
                imported = importlib.import_module(module)
                done.add(package)
                if name and not hasattr(imported, name):  # `hasattr` runs a lazy import too
                    importlib.import_module(f"{module}.{name}")
    if done:
        print(f"a spare worker has imported {', '.join(sorted(done))} for the next reload")


def _is_installed(package: str) -> bool:
    """False for code on PYTHONPATH or in an editable install, which may still be edited."""
    spec = importlib.util.find_spec(package)
    parts = Path(spec.origin or "").parts if spec else ()
    return "site-packages" in parts or "dist-packages" in parts
