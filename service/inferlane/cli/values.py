"""Parses the NAME=VALUE arguments of `inferlane infer`, by the type of each input."""

import io
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click
import numpy as np

from inferlane.cli import images
from inferlane.core.datatypes import BF16, BYTES, STORAGE
from inferlane.core.errors import suggestion
from inferlane.core.request import Parameter
from inferlane.server.repository.config.hosted import HOSTED
from inferlane_client import ModelMetadata, TensorMetadata


def pairs(words: Iterable[str], form: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not (name and equals):
            raise click.UsageError(f"expected {form}, got '{word[:80]}'")
        if name in found:
            raise click.UsageError(f"{name} is given twice")
        found[name] = value
    return found


def scalar(text: str) -> Parameter:
    value = _json_or_text(text)
    return value if isinstance(value, Parameter) else text


def read(name: str, text: str, model: ModelMetadata) -> Any:
    declared = {tensor.name: tensor for tensor in model.inputs}
    if model.platform in HOSTED:  # it takes any name and type
        tensor = None
    elif (tensor := declared.get(name)) is None:
        known = suggestion(name, declared) or f"; it has {', '.join(declared) or 'none'}"
        raise click.ClickException(f"model '{model.name}' has no input '{name}'{known}")
    try:
        if text.startswith("@") and not text.startswith("@@"):
            return _from_file(Path(text[1:]), tensor)
        value = _from_text(text.removeprefix("@"), tensor)
        # A hosted model's BYTES input may hold JSON, so a list or an object stays one.
        is_scalar = value is None or isinstance(value, int | float)
        is_string = name in declared and declared[name].datatype == BYTES
        return text if is_scalar and is_string else value
    except OSError as error:
        problem = f"cannot read {text[1:]}: {error.strerror or error}"
    except (ValueError, EOFError, RecursionError) as error:
        problem = str(error)
    raise click.ClickException(f"input '{name}': {problem}")


def refused_as_not_text(refusal: str, given: dict[str, str]) -> dict[str, str]:
    """The values that were read as JSON, where a hosted model's pydantic field is a string.

    Metadata has BYTES both for such a field and for one that takes any JSON.
    """
    return {
        name: text
        for name, text in given.items()
        if f'"type":"string_type","loc":["body","{name}"]' in refusal and not text.startswith("@")
    }


def _from_text(text: str, tensor: TensorMetadata | None) -> Any:
    value = _json_or_text(text)
    if tensor is None:
        return value
    if tensor.datatype == BYTES:
        first = value
        while isinstance(first, list) and first:
            first = first[0]
        # Bytes that are not UTF-8 reach Python's argv as surrogates.
        is_list = isinstance(value, list) and isinstance(first, str | list)
        return value if is_list else text.encode(errors="surrogateescape")
    if not isinstance(value, list | int | float):
        raise ValueError(f"expected {tensor.datatype} as JSON, such as [1, 2], got '{text[:80]}'")
    return value


def _from_file(path: Path, tensor: TensorMetadata | None) -> Any:
    data = sys.stdin.buffer.read() if str(path) == "-" else path.expanduser().read_bytes()
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        array = np.load(io.BytesIO(data), allow_pickle=False)
        return _fitted(array, tensor) if tensor else array
    if path.suffix == ".json":
        return _from_text(data.decode("utf-8-sig"), tensor)
    if tensor is None or tensor.datatype == BYTES:
        return data
    if not images.is_image(path, data):
        return _from_text(data.decode("utf-8-sig", "replace").strip(), tensor)
    if tensor.datatype == "UINT8" and len(tensor.shape) <= 2:  # the model decodes it
        return _fitted(np.frombuffer(data, np.uint8), tensor)
    return _fitted(images.pixels(data, tensor), tensor)


def _fitted(array: np.ndarray[Any, Any], tensor: TensorMetadata) -> np.ndarray[Any, Any]:
    """Adds a missing batch axis and casts to the input's type. An integer cast must be exact."""
    if array.ndim == len(tensor.shape) - 1:
        array = array[None]
    if tensor.datatype == BYTES or array.dtype.kind not in "biuf":
        return array
    wanted = STORAGE["FP32" if tensor.datatype == BF16 else tensor.datatype]
    with np.errstate(invalid="ignore"):
        cast = array.astype(wanted, copy=False)
    if wanted.kind != "f" and not np.array_equal(cast, array):
        raise ValueError(f"its {array.dtype} values do not all fit in {tensor.datatype}")
    return cast


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
