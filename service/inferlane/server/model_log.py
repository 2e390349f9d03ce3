"""Writes a line of the log under a model's name."""

import logging
from collections.abc import Sequence

from inferlane.core.request import Request

_log = logging.getLogger("inferlane.model")


def log_for_model(model: str, level: int, text: str, requests: Sequence[Request] = ()) -> None:
    """`requests` are those that the text is about."""
    ids = [
        each.header.id[:200] or (each.trace.request_id if each.trace else "") for each in requests
    ]
    fields: dict[str, object] = {"request_ids": [name for name in ids if name]}
    if len(requests) == 1 and (trace := requests[0].trace):
        fields["trace_id"] = trace.trace_id
    _log.log(level, "%s", text, extra={"model": model, "fields": fields})
