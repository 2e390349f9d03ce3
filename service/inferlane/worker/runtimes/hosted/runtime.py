"""Implements `Runtime` over a model that was written for another server."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol, cast

from inferlane.core.signature import SIGNATURE_KEY, Signature
from inferlane.worker.runtimes.base import Config, Instance, LoneTask, Runtime, Services, Task
from inferlane.worker.runtimes.hosted.documents import Field, declared_fields
from inferlane.worker.runtimes.hosted.exchange import ARRAYS, Exchange, ExchangeContext
from inferlane.worker.runtimes.hosted.hooks import HookRunner
from inferlane.worker.runtimes.hosted.script import setting


class Adapter(Protocol):
    """Drives one framework's model. Constructing it runs the script; `set_up` loads the model."""

    runner: HookRunner
    signature: Signature
    streams: bool
    error_key: str
    inputs: dict[str, Field]
    outputs: dict[str, Field]

    @property
    def health(self) -> Callable[[], object] | None: ...

    def set_up(self) -> None: ...

    async def serve(self, exchanges: list[Exchange]) -> None:
        """Answers or fails every exchange. An exception fails those that are still open."""

    def stop(self) -> None: ...


class HostedRuntime(Runtime):
    picks_outputs = True

    _adapter: Adapter
    _context: ExchangeContext

    def __init__(
        self,
        instance: Instance,
        services: Services,
        open_adapter: Callable[[Instance, Services, Config], Adapter],
    ) -> None:
        super().__init__(instance, services)
        self._open_adapter = functools.partial(open_adapter, instance, services)

    def complete(self, config: Config) -> Config:
        adapter = self._open(config)
        signature = adapter.signature._replace(
            takes_any_input=not config["input"],
            gives_any_output=not config["output"],
            reads_tensor_parameters=True,
            batches_whole_requests=True,
        )
        for side, fields in (("input", adapter.inputs), ("output", adapter.outputs)):
            config[side] = config[side] or [
                field.as_config(name, is_input=side == "input") for name, field in fields.items()
            ]
        if adapter.streams:
            config["model_transaction_policy"] = {"decoupled": True}
        elif config.get("model_transaction_policy", {}).get("decoupled"):
            config["model_transaction_policy"] = {"decoupled": False}
        return {**config, SIGNATURE_KEY: signature._asdict()}

    def initialize(self, config: Config) -> None:
        adapter = self._open(config)
        adapter.set_up()
        outputs = declared_fields(config["output"])
        if config["max_batch_size"]:
            outputs = {k: v._replace(dims=(-1, *(v.dims or (1,)))) for k, v in outputs.items()}
        self._context = ExchangeContext(
            adapter.runner,
            self._services,
            {**declared_fields(config["input"]), **adapter.inputs},
            # Outputs are cast to what the config declares, not to what the adapter publishes.
            {name: field for name, field in outputs.items() if field != adapter.outputs.get(name)},
            adapter.error_key,
            setting(config, ARRAYS).lower() in ("true", "1"),
        )

    @property
    def probe(self) -> Callable[[], bool] | None:
        runner, health = self._adapter.runner, self._adapter.health
        return None if health is None else lambda: bool(runner.finished(health()))

    def execute(self, tasks: Sequence[Task]) -> None:
        adapter = self._adapter
        exchanges = [Exchange(cast(LoneTask, task), self._context) for task in tasks]
        for batch in [[each] for each in exchanges] if adapter.runner.overlap else [exchanges]:
            adapter.runner.run(adapter.serve(batch), functools.partial(_fail, batch))

    def finalize(self) -> None:
        self._adapter.stop()

    def _open(self, config: Config) -> Adapter:
        """Runs the script on first use, because its arguments are in the config."""
        if not hasattr(self, "_adapter"):
            self._adapter = self._open_adapter(config)
        return self._adapter


def _fail(exchanges: list[Exchange], error: BaseException) -> None:
    for exchange in exchanges:
        exchange.fail(error)
