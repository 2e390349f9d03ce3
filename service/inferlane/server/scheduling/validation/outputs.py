"""Checks a model's outputs against its config."""

import logging
import math
from collections.abc import Sequence

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Tensor
from inferlane.core.spec import ModelSpec, Shape, TensorSpec, fits, show, translate
from inferlane.server.model_log import log_for_model


class OutputChecker:
    def __init__(self, spec: ModelSpec, strict: bool) -> None:
        self._spec = spec
        self._strict = strict
        self._warned: set[str] = set()

    def check(self, outputs: Sequence[Tensor], rows: int | None) -> None:
        """Undo `reshape`, and raise the InferenceError that must replace the response, if any.

        `rows` is None where a response need not have as many as its request.
        """
        spec = self._spec
        if len(outputs) > 1 and len({tensor.name for tensor in outputs}) != len(outputs):
            names = [tensor.name for tensor in outputs]
            raise self._error(f"has the same output twice in one response: {names}")
        batch: Shape = ((-1 if rows is None else rows),) if spec.max_batch_size else ()
        for tensor in outputs:
            declared = spec.outputs.get(tensor.name)
            if declared is None or spec.signature.gives_any_output:
                continue
            if declared.reshape is not None:
                self._restore(tensor, declared, batch)
            expected = batch + declared.dims
            if tensor.datatype == declared.datatype and (
                fits(tensor.shape, expected) or spec.is_padded_scalar(declared, tensor.shape)
            ):
                continue
            problem = (
                f"returned output '{tensor.name}' as {tensor.datatype} {show(tensor.shape)}, "
                f"but its config says {declared.datatype} {show(expected)}"
            )
            if self._strict:
                raise self._error(problem)
            if tensor.name not in self._warned:
                self._warned.add(tensor.name)
                advice = "It is sent as it is; --strict-outputs makes this an error"
                log_for_model(
                    spec.name, logging.WARNING, f"model '{spec.name}' {problem}. {advice}"
                )

    def _restore(self, tensor: Tensor, declared: TensorSpec, batch: Shape) -> None:
        assert declared.reshape is not None
        head, tail = tensor.shape[: len(batch)], tensor.shape[len(batch) :]
        if len(head) == len(batch):
            if fits(tail, declared.reshape):
                tensor.shape = head + translate(tail, declared.reshape, declared.dims)
                return
            if fits(tail, declared.dims):
                return
            if -1 not in declared.dims and math.prod(tail) == math.prod(declared.dims):
                tensor.shape = head + declared.dims
                return
        raise self._error(
            f"returned output '{tensor.name}' with shape {show(tensor.shape)}, which cannot be "
            f"reshaped from {show(batch + declared.reshape)} to {show(batch + declared.dims)}"
        )

    def _error(self, problem: str) -> InferenceError:
        return InferenceError(Code.INTERNAL, f"model '{self._spec.name}' {problem}")
