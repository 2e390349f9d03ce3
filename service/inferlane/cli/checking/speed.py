"""Finds settings that are valid but make a model slower than it could be."""

import re
from collections.abc import Iterator

from inferlane.core.errors import ConfigError
from inferlane.core.padding import LENGTH_AXIS
from inferlane.core.spec import PYTHON
from inferlane.server.repository.config.backends import is_ensemble, runtime_of
from inferlane.server.repository.config.hosted import HOSTED
from inferlane.server.repository.config.settings import MERGE_REQUESTS
from inferlane_protocol.model_config_pb2 import ModelConfig

_JOINS = re.compile(r"\b(concat\w*|cat|[hv]?stack|pad_sequence|extend)\(")
_LOOPS = re.compile(r"\bfor\b.* in .*\brequests\b")


def lost_speed(config: ModelConfig, source_code: str, *, is_final: bool) -> Iterator[ConfigError]:
    """`is_final` is false if the model may still auto-complete its config when it loads."""
    if is_ensemble(config) or config.backend in HOSTED or config.HasField("sequence_batching"):
        return
    size = config.max_batch_size
    batches = config.HasField("dynamic_batching") or LENGTH_AXIS in config.parameters
    if size > 1 and not batches and (is_final or "set_dynamic_batching" not in source_code):
        yield ConfigError(
            f"{size} rows fit in a batch, but requests never share one; add dynamic_batching {{ }}",
            "max_batch_size",
        )
    if config.HasField("dynamic_batching") and size <= 1 and is_final:
        yield ConfigError(
            "dynamic_batching joins nothing unless max_batch_size is above 1", "dynamic_batching"
        )
    if batches and size > 1:
        yield from _in_batches(config, source_code)


def _in_batches(config: ModelConfig, source_code: str) -> Iterator[ConfigError]:
    is_python, pads = runtime_of(config) == PYTHON, LENGTH_AXIS in config.parameters
    merges = pads or MERGE_REQUESTS in config.parameters
    for index, tensor in enumerate(config.input):
        if -1 in tensor.dims and not (tensor.allow_ragged_batch or pads):
            fix = "have clients pad it to a few sizes"
            if is_python and not merges:
                fix = "add allow_ragged_batch: true if the model pads them itself"
            if not config.model_transaction_policy.decoupled:
                axis = list(tensor.dims).index(-1) + 1
                fix = f'set the parameter {LENGTH_AXIS} to "{axis}" to have them padded, or {fix}'
            yield ConfigError(
                f"requests whose '{tensor.name}' differs in shape never share a batch; {fix}",
                *("input", index, "dims"),
            )
    largest = max(config.dynamic_batching.preferred_batch_size, default=config.max_batch_size)
    if largest < config.max_batch_size:
        yield ConfigError(
            f"requests are joined up to {largest} rows, although max_batch_size is "
            f"{config.max_batch_size}; leave preferred_batch_size out",
            *("dynamic_batching", "preferred_batch_size"),
        )
    is_ragged = any(tensor.allow_ragged_batch for tensor in config.input)
    may_merge = is_python and not (merges or is_ragged or config.model_transaction_policy.decoupled)
    if may_merge and _LOOPS.search(source_code) and not _JOINS.search(source_code):
        yield ConfigError(
            "the model seems to run each request by itself, so a batch gains it nothing; if it "
            f'handles several rows, set the parameter {MERGE_REQUESTS} to "true"',
            "dynamic_batching",
        )
