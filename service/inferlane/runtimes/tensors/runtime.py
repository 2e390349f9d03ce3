"""The runtime of every tensor format: only the `Module` differs."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from inferlane.core.arrays import Array
from inferlane.core.errors import LoadError
from inferlane.runtimes.base import Config, Instance, Merging, Services, Task
from inferlane.runtimes.failures import batch_failure, model_traceback
from inferlane.runtimes.tensors import signature
from inferlane.runtimes.tensors.files import refuse_placeholder
from inferlane.runtimes.tensors.module import ModuleFactory
from inferlane.runtimes.tensors.pipeline import DevicePipeline


class TensorRuntime:
    probe = None

    def __init__(self, instance: Instance, services: Services, factory: ModuleFactory) -> None:
        self._instance = instance
        self._services = services
        self._pipeline: DevicePipeline | None = None
        self.merging = Merging.NEVER
        if Path(instance.file).is_file():
            refuse_placeholder(Path(instance.file))
        if instance.kind == "GPU":
            services.devices[instance.device_id]  # says what is missing, if it cannot be used
        self._module = factory(instance, services)

    def complete(self, config: Config) -> Config:
        whole = signature.with_sequence_tensors(config)
        described = self._module.describe(whole)
        completed = signature.complete(whole, described) if described else whole
        return signature.without_sequence_tensors(completed)

    def initialize(self, config: Config) -> None:
        instance, module = self._instance, self._module
        config = signature.with_sequence_tensors(config)
        if not config["output"]:
            raise LoadError(
                f"{Path(instance.file).name} does not describe the model's inputs and outputs "
                "here, so config.pbtxt must list them"
            )
        if described := module.describe(config):
            signature.check(config, described)
        module.prepare(config)
        if config["max_batch_size"] > 0:
            self.merging = Merging.ALWAYS
        if instance.kind == "GPU" and module.takes_device_tensors:
            self._pipeline = DevicePipeline(
                instance.name, module, self._services.devices, instance.device_id, self._fail
            )

    def place(self, parts: Sequence[Array]) -> Array:
        if self._pipeline:
            return self._pipeline.place(parts)
        return self._services.devices.join_on_host(parts)

    def execute(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if self._pipeline:
                self._pipeline.execute(task)
                continue
            try:
                outputs = self._module.run(dict(task.take_inputs()), task.header.outputs, None)
                task.respond(outputs, flush=False)
            except Exception as error:
                self._fail(task, error)

    def when_finished(self, callback: Callable[[], None]) -> None:
        if self._pipeline:
            self._pipeline.when_finished(callback)
        else:
            callback()

    def finalize(self) -> None:
        if self._pipeline:
            self._pipeline.close()

    def _fail(self, task: Task, error: BaseException) -> None:
        self._services.log(
            logging.ERROR, f"a batch failed:\n{model_traceback(error)}", task.call_ids
        )
        task.respond(None, error=batch_failure(self._instance.name, error))
