"""The runtime of every tensor format: only the `Module` differs."""

from collections.abc import Callable, Sequence
from pathlib import Path

from inferlane.core.arrays import Array
from inferlane.core.errors import LoadError
from inferlane.worker.runtimes.base import Config, Instance, Merging, Runtime, Services, Task
from inferlane.worker.runtimes.failures import batch_failure, log_failure
from inferlane.worker.runtimes.tensors import signature
from inferlane.worker.runtimes.tensors.files import refuse_placeholder
from inferlane.worker.runtimes.tensors.module import ModuleFactory
from inferlane.worker.runtimes.tensors.pipeline import DevicePipeline


class TensorRuntime(Runtime):
    reuses_outputs = False

    def __init__(self, instance: Instance, services: Services, factory: ModuleFactory) -> None:
        super().__init__(instance, services)
        self._pipeline: DevicePipeline | None = None
        if Path(instance.file).is_file():
            refuse_placeholder(Path(instance.file))
        if instance.kind == "GPU":
            services.devices[instance.device_id].device.make_current()  # raises if it is unusable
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
        if instance.kind == "GPU":
            # The load wrote the weights on the default stream, and a lane reads them on its own.
            loading = self._services.devices[instance.device_id].device.current_stream()
            loading.record().synchronize()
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
        log_failure(self._services, "a batch", error, [task])
        task.respond(None, error=batch_failure(self._instance.name, error))
