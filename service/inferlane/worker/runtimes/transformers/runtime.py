"""The runtime of the `transformers` backend: works out the task, and leaves the rest to it."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch

from inferlane.core.errors import LoadError
from inferlane.core.signature import SIGNATURE_KEY, Signature
from inferlane.core.text_models import GENERATE
from inferlane.worker.runtimes.base import Config, Instance, Runtime, Services, Task
from inferlane.worker.runtimes.tensors.module import warn_of_unused_parameters
from inferlane.worker.runtimes.transformers.encoding.runner import EncoderRunner
from inferlane.worker.runtimes.transformers.folder import ModelFolder
from inferlane.worker.runtimes.transformers.generation.runner import GeneratorRunner
from inferlane.worker.runtimes.transformers.settings import read_settings


class Runner(Protocol):
    """Serves the requests of one task. Constructing it loads the model."""

    def complete(self, config: Config) -> Config: ...

    def execute(self, tasks: Sequence[Task]) -> None: ...

    def close(self) -> None: ...


class TransformersRuntime(Runtime):
    def __init__(self, instance: Instance, services: Services) -> None:
        super().__init__(instance, services)
        self._folder = ModelFolder(Path(instance.file).parent)
        self._task = ""
        self._runner: Runner | None = None

    def complete(self, config: Config) -> Config:
        completed = self._load(config).complete(config)
        return completed | {SIGNATURE_KEY: Signature(task=self._task)._asdict()}

    def initialize(self, config: Config) -> None:
        warn_of_unused_parameters(config, ("EXECUTION_ENV_PATH",), self._services)
        self._load(config)

    def execute(self, tasks: Sequence[Task]) -> None:
        assert self._runner
        self._runner.execute(tasks)

    def finalize(self) -> None:
        if self._runner:
            self._runner.close()

    def _load(self, config: Config) -> Runner:
        """Only a model's first instance is asked to complete the config."""
        if self._runner:
            return self._runner
        instance, settings = self._instance, read_settings(config)
        self._task = settings.task or self._folder.infer_task()
        device = self._device()
        if not instance.user_set_threads:
            torch.set_num_threads(instance.threads)
        arguments = (self._folder, settings, device, instance.name, self._services)
        if self._task == GENERATE:
            self._runner = GeneratorRunner(*arguments)
        elif config.get("model_transaction_policy", {}).get("decoupled"):
            raise LoadError(f"a model whose task is {self._task} cannot be decoupled")
        else:
            self._runner = EncoderRunner(self._task, *arguments)
        self._services.log(
            logging.INFO, f"'{instance.name}' has the task {self._task}, on {device}"
        )
        return self._runner

    def _device(self) -> torch.device:
        instance = self._instance
        if instance.kind == "CPU" or (instance.kind == "MODEL" and not torch.cuda.is_available()):
            return torch.device("cpu")
        self._services.devices[instance.device_id].device.make_current()  # raises if it is unusable
        # torch prefers cuDNN's attention on newer GPUs. It builds and keeps a plan for each new
        # shape, which is slow, and nearly every batch of texts or step of generation has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        return torch.device("cuda", instance.device_id)
