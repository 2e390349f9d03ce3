"""Says which extra installs a package that a backend lacks."""

from inferlane.core.errors import LoadError

# For each backend: the extra that installs it, and the packages that it imports.
_EXTRAS = {
    "pytorch": ("torch", ("torch",)),
    "onnxruntime": ("onnx", ("onnxruntime",)),
    "fil": ("forest", ("lightgbm", "treelite", "xgboost")),
    "tensorflow": ("tensorflow", ("tensorflow",)),
    "transformers": ("transformers", ("torch", "transformers", "tokenizers", "safetensors")),
}


def explained(backend: str, error: ModuleNotFoundError) -> Exception:
    """A LoadError with the pip command, or the same error if no extra has the package."""
    extra, packages = _EXTRAS[backend]
    if error.name not in packages:
        return error
    return LoadError(
        f"the {backend} backend needs {error.name}, which is not installed; "
        f"install inferlane with its extra, inferlane[{extra}]. "
        f"In a clone of inferlane, run: pip install '.[{extra}]'"
    )
