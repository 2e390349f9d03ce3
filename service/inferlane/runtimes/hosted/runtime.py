"""Implements `Runtime` over a model that was written for another server."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, cast

from inferlane.core import hosting
from inferlane.core.arrays import Array
from inferlane.core.hosting import Plan
from inferlane.runtimes.base import Config, Instance, LoneTask, Merging, Services, Task
from inferlane.runtimes.hosted.calls import Calls
from inferlane.runtimes.hosted.documents import Field, declared_fields
from inferlane.runtimes.hosted.exchange import Exchange, Terms
from inferlane.runtimes.hosted.script import setting


class Guest(Protocol):
    """Constructing one runs its script, but does not set its model up."""

    calls: Calls
    plan: Plan
    streams: bool
    error_key: str

    @property
    def inputs(self) -> Mapping[str, Field]: ...

    @property
    def outputs(self) -> Mapping[str, Field]: ...

    @property
    def health(self) -> Callable[[], object] | None: ...

    def set_up(self) -> None: ...

    async def serve(self, exchanges: list[Exchange]) -> None:
        """End each of them. An exception fails those that are left."""

    def stop(self) -> None: ...


class HostedRuntime:
    merging = Merging.NEVER

    _terms: Terms

    def __init__(
        self,
        instance: Instance,
        services: Services,
        open_guest: Callable[[Instance, Services, Config], Guest],
    ) -> None:
        self._services = services
        self._open_guest = functools.partial(open_guest, instance, services)
        self._opened: Guest | None = None

    def complete(self, config: Config) -> Config:
        guest = self._guest(config)
        for side, fields in (("input", guest.inputs), ("output", guest.outputs)):
            config[side] = config[side] or [
                field.as_config(name, is_input=side == "input") for name, field in fields.items()
            ]
        if guest.streams:
            config["model_transaction_policy"] = {"decoupled": True}
        elif config.get("model_transaction_policy", {}).get("decoupled"):
            config["model_transaction_policy"] = {"decoupled": False}
        return {**config, hosting.PLAN_KEY: guest.plan._asdict()}

    def initialize(self, config: Config) -> None:
        guest = self._guest(config)
        guest.set_up()
        outputs = declared_fields(config["output"])
        if config["max_batch_size"]:
            outputs = {k: v._replace(dims=(-1, *(v.dims or (1,)))) for k, v in outputs.items()}
        self._terms = Terms(
            guest.calls,
            self._services.log,
            {**declared_fields(config["input"]), **guest.inputs},
            # An answer is made to fit what the user declared, but not what the guest only guessed.
            {name: field for name, field in outputs.items() if field != guest.outputs.get(name)},
            guest.error_key,
            setting(config, hosting.ARRAYS).lower() in ("true", "1"),
        )

    @property
    def probe(self) -> Callable[[], bool] | None:
        assert self._opened
        calls, health = self._opened.calls, self._opened.health
        return None if health is None else lambda: bool(calls.finished(health()))

    def place(self, parts: Sequence[Array]) -> Array:
        return self._services.devices.join_on_host(parts)

    def execute(self, tasks: Sequence[Task]) -> None:
        guest = self._opened
        assert guest
        exchanges = [Exchange(cast(LoneTask, task), self._terms) for task in tasks]
        for batch in [[each] for each in exchanges] if guest.calls.overlap else [exchanges]:
            guest.calls.run(guest.serve(batch), functools.partial(_fail, batch))

    def when_finished(self, callback: Callable[[], None]) -> None:
        callback()

    def finalize(self) -> None:
        assert self._opened
        self._opened.stop()

    def _guest(self, config: Config) -> Guest:
        """The script runs only now, since the config may have its arguments."""
        self._opened = self._opened or self._open_guest(config)
        return self._opened


def _fail(exchanges: list[Exchange], error: BaseException) -> None:
    for exchange in exchanges:
        exchange.fail(error)
