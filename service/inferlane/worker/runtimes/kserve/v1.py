"""KServe's v1 payloads, for both scripts and pytorchserver folders."""

from typing import Any

from inferlane.core.documents import shown
from inferlane.worker.runtimes.hosted.errors import StatusError
from inferlane.worker.runtimes.hosted.exchange import Exchange

INSTANCES, PREDICTIONS = "instances", "predictions"
LIST_KEYS = (INSTANCES, "inputs")


def is_explanation(exchange: Exchange) -> bool:
    return exchange.path.partition("?")[0].endswith(":explain")


def payload(exchange: Exchange) -> dict[str, Any]:
    """A v2 request's tensors as a v1 dict. A sole tensor, of any name, is the instances."""
    if len(exchange.inputs) == 1:
        (name,) = exchange.inputs
        return {name if name in LIST_KEYS else INSTANCES: exchange.value(name, as_list=True)}
    return {name: exchange.value(name, as_list=name in LIST_KEYS) for name in exchange.inputs}


def validate(document: Any) -> None:
    instances = document.get(INSTANCES, []) if isinstance(document, dict) else []
    if isinstance(instances, str | int | float | dict | None):
        raise StatusError(400, f'Expected "instances" to be a list, got {shown(instances)}')
