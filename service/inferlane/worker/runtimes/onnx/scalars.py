"""Converts between an ONNX model's scalars and the shape [1] that Triton gives them."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inferlane.core.arrays import Array
from inferlane.core.spec import show
from inferlane.worker.runtimes.base import Config, NamedArrays, Services
from inferlane.worker.runtimes.onnx.file import inputs_of_unknown_rank
from inferlane.worker.runtimes.tensors.signature import model_dims, sequence_names


class Scalars:
    """A scalar has `dims: [1]` in Triton's configs, and no dims after our auto-complete.

    With no dims, a client of Triton's auto-complete still sends a last dimension of 1, and expects
    one on the outputs. So a request is answered in the form that its own scalars came in.
    """

    def __init__(self, session: Any, file: Path, config: Config, services: Services) -> None:
        self._rank = int(config["max_batch_size"] > 0)  # of a tensor with no dims
        added = sequence_names(config)
        self._bare_inputs, self._bare_outputs = (
            {t["name"] for t in config[kind] if not t["dims"] and t["name"] not in added}
            for kind in ("input", "output")
        )
        self._output_shapes = {
            tensor["name"]: (1,) * len(dims)
            for tensor in config["output"]
            if not self._rank and set(dims := model_dims(tensor)) <= {1, -1}
        }
        arguments = (*session.get_inputs(), *session.get_overridable_initializers())
        shapeless = {argument.name for argument in arguments if not argument.shape}
        given = {t["name"]: model_dims(t) for t in config["input"] if t["name"] in shapeless}
        unknown = inputs_of_unknown_rank(file) if any(given.values()) else set()
        self._inputs = set()
        for name, dims in given.items():
            if not dims or name in unknown:
                continue
            readings = f"input '{name}' is a scalar in the model, but {show(dims)} in the config"
            if self._rank or (set(dims) != {1} and dims != (-1,)):
                # A model that only broadcasts it gives right answers, so it is not refused.
                advice = "To bind it as a scalar, give it dims [1] and set max_batch_size to 0"
                services.log(
                    logging.WARNING, f"{readings}; the model gets it in that shape. {advice}"
                )
            else:
                services.log(logging.INFO, f"{readings}; one element is bound with no dimensions")
                self._inputs.add(name)

    def for_model(self, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        if not (self._inputs or self._bare_inputs):
            return inputs
        bound = dict(inputs)
        for name, array in inputs.items():
            if name in self._bare_inputs or (name in self._inputs and math.prod(array.shape) == 1):
                bound[name] = array.reshaped(array.shape[: self._rank])
        return bound

    def for_client(self, inputs: Mapping[str, Array], outputs: NamedArrays) -> NamedArrays:
        as_triton = any(len(inputs[n].shape) > self._rank for n in self._bare_inputs if n in inputs)
        answer = []
        for name, array in outputs:
            if len(array.shape) == self._rank:
                if as_triton and name in self._bare_outputs:
                    array = array.reshaped((*array.shape, 1))
                elif shape := self._output_shapes.get(name):
                    array = array.reshaped(shape)
            answer.append((name, array))
        return answer
