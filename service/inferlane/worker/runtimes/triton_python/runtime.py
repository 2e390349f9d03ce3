"""Drives a `TritonPythonModel` through its hooks."""

import gc
import json
import logging
import sys
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inferlane.core.arrays import Array
from inferlane.core.errors import Code, InferenceError, LoadError
from inferlane.core.values import as_parameter
from inferlane.worker.runtimes.base import Config, Instance, Merging, Runtime, Services, Task
from inferlane.worker.runtimes.failures import batch_failure, log_failure
from inferlane.worker.runtimes.namespaces import Namespace
from inferlane.worker.runtimes.triton_python import lost_senders
from inferlane.worker.runtimes.triton_python.host import (
    ModelHost,
    RunningBatch,
    current_task,
    running_batch,
)
from inferlane.worker.runtimes.triton_python.loader import import_backend_script, import_model
from inferlane.worker.runtimes.triton_python.sender import Sender, SenderContext
from inferlane.worker.runtimes.triton_python.sharing import tell_models_apart
from triton_python_backend_utils import (
    InferenceRequest,
    InferenceResponse,
    ModelConfig,
    Tensor,
    _host,
    using_decoupled_model_transaction_policy,
)

if TYPE_CHECKING:
    from inferlane.worker.runtimes.coroutines import LoopThread

_RETURNED_FOR_RESCHEDULED = InferenceError(
    Code.INTERNAL,  # the spelling is Triton's
    "Expected a None object in the execute function return list for reschduled request",
)


class PythonRuntime(Runtime):
    takes_plain_inputs = True

    def __init__(self, instance: Instance, services: Services, labels_output: bool = True) -> None:
        super().__init__(instance, services)
        self._host = ModelHost(instance, services)
        self._context = SenderContext(
            instance.name, instance.stuck_timeout, services.log, self._host.arrays_of
        )
        self._model: Any = None
        self._loop_thread: LoopThread | None = None
        self._loop_lock = threading.Lock()
        _host.current.set(self._host)
        # Triton's own name for the module that holds its classes.
        sys.modules.setdefault("c_python_backend_utils", sys.modules["triton_python_backend_utils"])
        self.merging = Merging.IF_ALIKE if instance.merge_requests else Merging.NEVER
        self._loading: Callable[[], AbstractContextManager[None]] = nullcontext
        self._namespace: Namespace | None = None
        file = Path(instance.file)
        if services.shares_worker:
            tell_models_apart(labels_output)
            root = file.parent if instance.runs_backend_script else file.parent.parent
            namespace = self._namespace = Namespace(file, root, self._host)
            self._loading = namespace.loading
            module = namespace.import_model()
        else:
            _host.fallback = lambda: self._host
            if instance.runs_backend_script:
                module = import_backend_script(file)
            else:
                module = import_model(file, Path(instance.folder, instance.version).absolute())
        if not hasattr(module, "TritonPythonModel"):
            raise LoadError(f"{instance.file} defines no class named TritonPythonModel")
        self._class = module.TritonPythonModel

    def complete(self, config: Config) -> Config:
        hook = getattr(self._class, "auto_complete_config", None)
        if hook is None:
            return config
        with self._loading():
            completed = hook(ModelConfig(json.dumps(config)))
        if not isinstance(completed, ModelConfig):
            raise LoadError(
                "auto_complete_config must return the ModelConfig that it was given, "
                f"but returned {type(completed).__name__}"
            )
        return completed.as_dict()

    def initialize(self, config: Config) -> None:
        instance = self._instance
        decoupled = using_decoupled_model_transaction_policy(config)
        iterative = config.get("sequence_batching", {}).get("iterative_sequence", False)
        self._context = self._context._replace(decoupled=decoupled, iterative=iterative)
        if decoupled:
            lost_senders.watch_exceptions()
        force_cpu = config["parameters"].get("FORCE_CPU_ONLY_INPUT_TENSORS", {})
        self._host.takes_device_tensors = force_cpu.get("string_value") == "no"
        model = self._class()
        if hasattr(model, "initialize"):
            arguments = {
                "model_config": json.dumps(config),
                "model_name": instance.model,
                "model_version": instance.version,
                "model_repository": instance.folder,
                "model_instance_kind": instance.kind,
                "model_instance_device_id": str(instance.device_id),
                "model_instance_name": instance.name,
            }
            with self._loading():
                result = model.initialize(arguments)
            if isawaitable(result):
                self._result_of(self._while_loading(result))
        if not hasattr(model, "execute"):
            self._services.log(logging.WARNING, "TritonPythonModel has no execute method")
        self._host.threads_from_load = frozenset(threading.enumerate())
        self._model = model
        gc.collect(1)  # so that looking for lost senders never scans what the load has built

    @property
    def probe(self) -> Callable[[], bool] | None:
        return self._ask_ready if hasattr(self._model, "is_ready") else None

    def place(self, parts: Sequence[Array]) -> Array:
        if self._host.takes_device_tensors:
            return self._services.devices.join_in_place(parts)
        return self._services.devices.join_on_host(parts)

    def execute(self, tasks: Sequence[Task]) -> None:
        # Holding the senders lets an exception in `execute` be reported, instead of their loss.
        senders: list[Sender] = []
        batch = RunningBatch([], True)
        for task in tasks:
            saved: Any = task.saved_state
            senders.append(saved or Sender(task, self._context))
            batch.call_ids += task.call_ids
        token = running_batch.set(batch)
        try:
            result = self._model.execute(list(map(self._request, tasks, senders)))
            if self._context.decoupled and not self._context.iterative and isawaitable(result):
                batch.holds_lane = False  # such calls overlap
                settling = self._settle_later(result, senders, batch)
                self._loop().start(settling, partial(self._fail, senders))
            else:
                self._settle(self._result_of(result), senders)
        except BaseException as error:
            self._fail(senders, error)
        finally:
            batch.holds_lane = False
            running_batch.reset(token)
        for sender in senders:
            if not sender.ended:
                lost_senders.watch(sender)

    def abort_sequence(self, sequence_id: int | str, reason: str) -> None:
        if not (hook := getattr(self._model, "on_sequence_abort", None)):
            return

        async def on_the_loop() -> None:
            if isawaitable(result := hook(sequence_id, reason)):
                await result

        # An async `execute` may still be at work on the loop, and the hook must not overtake it.
        overlaps = self._context.decoupled and iscoroutinefunction(self._model.execute)
        self._result_of(on_the_loop() if overlaps else hook(sequence_id, reason))

    def finalize(self) -> None:
        try:
            if hasattr(self._model, "finalize"):
                self._result_of(self._model.finalize())
        finally:
            if self._namespace:
                self._namespace.close()

    async def _while_loading(self, work: Awaitable[object]) -> None:
        with self._loading():  # the model's module names resolve only on a thread with the turn
            await work

    def _request(self, task: Task, sender: Sender) -> InferenceRequest:
        # The constructor's checks are for models; these fields have passed the front end's.
        request, header = object.__new__(InferenceRequest), task.header
        request._id = header.id
        request._correlation_id = header.correlation_id
        request._inputs = [Tensor._wrap(name, array) for name, array in task.take_inputs()]
        request._outputs = header.outputs
        request._model_name = self._instance.model
        request._model_version = int(self._instance.version)
        request._flags = header.flags
        request._timeout = header.timeout_us
        request._preferred_memory = None
        request._parameters = header.parameters
        request._sender = sender
        return request

    async def _settle_later(
        self, result: Awaitable[object], senders: list[Sender], batch: RunningBatch
    ) -> None:
        batch.task = current_task()
        self._settle(await result, senders)

    def _settle(self, result: object, senders: list[Sender]) -> None:
        if result is not None:  # with None, the model answers through the senders
            for index, response in enumerate(self._checked(result, len(senders))):
                if response is None:
                    continue
                sender = senders[index]
                if sender.wants_reschedule:
                    sender._fail(_RETURNED_FOR_RESCHEDULED)
                    continue
                try:
                    sender._return(response)
                except Exception as error:  # it cannot be encoded, so fail this request alone
                    self._fail([sender], error)
        if self._context.iterative:
            for sender in senders:
                if sender.wants_reschedule:
                    sender._reschedule()

    def _checked(self, result: object, count: int) -> list[InferenceResponse | None]:
        if self._context.decoupled:
            problem = (
                f"Python model '{self._instance.name}' is using the decoupled mode and the "
                "execute function must return None."
            )
        elif not isinstance(result, list):
            problem = f"Expected a list in the execute return, found {type(result).__name__}."
        elif len(result) != count:
            problem = (
                "Number of InferenceResponse objects do not match the number of InferenceRequest "
                f"objects. Expected {count}, got {len(result)}."
            )
        else:
            for item in result:
                if item is not None and not isinstance(item, InferenceResponse):
                    problem = (
                        "Expected an 'InferenceResponse' object in the execute function return "
                        f"list, found {type(item).__name__}."
                    )
                    break
            else:
                return result
        raise InferenceError(Code.INTERNAL, problem)

    def _fail(self, senders: list[Sender], error: BaseException) -> None:
        log_failure(self._services, "execute", error, [sender._task for sender in senders])
        failure = batch_failure(self._instance.name, error)
        for sender in senders:
            sender._fail(failure)

    def _ask_ready(self) -> bool:
        _host.current.set(self._host)
        ready = self._result_of(self._model.is_ready())
        if not isinstance(as_parameter(ready), bool):
            raise TypeError(f"is_ready must return a bool, got {type(ready).__name__}")
        return bool(ready)

    def _result_of(self, result: Any) -> Any:
        """What a hook returned, after running it if the hook is async."""
        if result is None or type(result) is list or not isawaitable(result):
            return result
        return self._loop().finish(result)

    def _loop(self) -> "LoopThread":
        # Imported late: most models never need asyncio, and it is slow to import.
        from inferlane.worker.runtimes.coroutines import LoopThread

        with self._loop_lock:
            self._loop_thread = self._loop_thread or LoopThread(f"{self._instance.name} loop")
        return self._loop_thread
