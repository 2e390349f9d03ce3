"""What KServe's v1 protocol and its two kinds of model here have in common."""

from typing import Any

from inferlane.core.documents import shown
from inferlane.runtimes.hosted.exchange import Exchange
from inferlane.runtimes.hosted.refusals import Refusal

INSTANCES, PREDICTIONS = "instances", "predictions"
_LISTS = (INSTANCES, "inputs")


def is_explanation(exchange: Exchange) -> bool:
    return exchange.path.partition("?")[0].endswith(":explain")


def payload(exchange: Exchange) -> Any:
    """A sole tensor, whatever its name, is the instances."""
    if exchange.is_whole:
        return exchange.document()
    if len(exchange.inputs) == 1:
        (name,) = exchange.inputs
        return {name if name in _LISTS else INSTANCES: exchange.value(name, as_list=True)}
    return {name: exchange.value(name, as_list=name in _LISTS) for name in exchange.inputs}


def validate(document: Any) -> None:
    instances = document.get(INSTANCES, []) if isinstance(document, dict) else []
    if isinstance(instances, str | int | float | dict | None):
        raise Refusal(400, f'Expected "instances" to be a list, got {shown(instances)}')
