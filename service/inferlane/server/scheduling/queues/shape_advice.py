"""Tells the operator, once, that unequal shapes keep a model's requests out of one batch."""

import logging
from typing import TypeAlias, cast

from inferlane.core.padding import LENGTH_AXIS
from inferlane.core.spec import PADDING_BACKENDS, ModelSpec, Shape, show, translate
from inferlane.server.model_log import log_for_model
from inferlane.server.scheduling.job import Job

_Key: TypeAlias = frozenset[tuple[str, Shape | None]]  # as `InputChecker` makes it


class ShapeAdvice:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        varies = any(-1 in tensor.dims for tensor in spec.inputs.values())
        self.is_pending = varies and spec.backend in PADDING_BACKENDS

    def review(self, batch: list[Job], left: Job) -> None:
        """`left` is the request at the head of the queue, now that the batch has gone."""
        spec = self._spec
        if left.batch_key == batch[0].batch_key:
            return
        if sum([job.rows for job in batch]) + left.rows > spec.max_batch_size:
            return
        ours, theirs = (dict(cast(_Key, job.batch_key)) for job in (batch[0], left))
        for name in spec.inputs:
            one, other = ours.get(name), theirs.get(name)
            if one and other and one != other:
                self.is_pending = False
                log_for_model(spec.name, logging.WARNING, self._advice(name, one, other))
                return

    def _advice(self, name: str, one: Shape, other: Shape) -> str:
        spec, tensor = self._spec, self._spec.inputs[name]
        if tensor.reshape is not None:
            one, other = (translate(shape, tensor.reshape, tensor.dims) for shape in (one, other))
        axis = next(n for n, (a, b) in enumerate(zip(one, other, strict=True), start=1) if a != b)
        fix = f'to have them padded, set the parameter {LENGTH_AXIS} to "{axis}"'
        if spec.lengths:
            fix = f"the parameter {LENGTH_AXIS} does not name its axis {axis}"
        elif spec.decoupled:
            fix = "if the model can take both at once, give the input allow_ragged_batch: true"
        return (
            f"requests cannot share a batch, because the rows of input '{name}' differ in shape, "
            f"such as {show(one)} and {show(other)}; {fix}"
        )
