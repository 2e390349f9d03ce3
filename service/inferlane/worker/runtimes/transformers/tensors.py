"""The tensors of each task, as they stand in the model's config."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from inferlane.core import datatypes
from inferlane.core.arrays import HostArray
from inferlane.core.errors import LoadError, suggestion
from inferlane.worker.runtimes.base import Config


class Declared(NamedTuple):
    name: str
    datatype: str = datatypes.BYTES
    size: int = 1
    optional: bool = False


def declare(config: Config, kind: str, tensors: Iterable[Declared]) -> list[Config]:
    """The config's inputs or outputs. It need list none, but what it lists must be right."""
    ours = {
        tensor.name: {
            "name": tensor.name,
            "data_type": datatypes.to_config_name(tensor.datatype),
            "dims": [tensor.size],
            **({"optional": tensor.optional} if kind == "input" else {}),
        }
        for tensor in tensors
    }
    for given in config[kind]:
        name = given["name"]
        if name not in ours:
            raise LoadError(
                f"the config has {kind} '{name}', but the model's {kind}s are "
                f"{list(ours)}{suggestion(name, ours)}"
            )
        datatype, dims = ours[name]["data_type"], ours[name]["dims"]
        fits = given["data_type"] in (datatype, "TYPE_INVALID") and given["dims"] in (
            dims,
            [-1],
            [],
        )
        if not fits or "reshape" in given:
            raise LoadError(
                f"{kind} '{name}' must be {datatype} with the dims {dims} and no reshape; "
                "the config need not list it"
            )
        ours[name] = given | ours[name]
    return list(ours.values())


def text_array(texts: list[str]) -> HostArray:
    return HostArray(datatypes.BYTES, np.array([text.encode() for text in texts], object))
