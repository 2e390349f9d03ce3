"""Takes a model through the steps of a server's load, in this process."""

import contextlib
import contextvars
import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue

from inferlane.core.errors import LoadError, describe
from inferlane.core.spec import PYTHON, TRANSFORMERS, ModelSpec
from inferlane.core.values import config_to_json
from inferlane.server.repository.config.as_json import with_completion
from inferlane.server.repository.config.defaults import Hardware, fill_batching
from inferlane.server.repository.config.hosted import HOSTED
from inferlane.server.repository.config.settings import check_settings
from inferlane.server.repository.config.specs import full_spec
from inferlane.server.repository.discovery.folders import find_models
from inferlane.server.repository.discovery.source import (
    LoadOptions,
    Source,
    pointing_at,
    read_source,
)
from inferlane.testing._callees import LocalServices, StandIn
from inferlane.worker.runtimes.base import Instance, Runtime, Task
from inferlane.worker.runtimes.registry import open_runtime
from inferlane.worker.runtimes.triton_python.runtime import PythonRuntime

_USE_A_SERVER = "so it needs a LocalServer"


class Loaded:
    """A loaded model. The constructor raises LoadError or StartupError if the load fails."""

    def __init__(self, path: Path, version: int | None, callees: Mapping[str, StandIn]) -> None:
        source = _read(path)
        self.services = LocalServices(source.config.name, callees)
        # The runtime sets context variables, which must not leak into the test's own context.
        self._context = contextvars.Context()
        self._lock = threading.Lock()
        self._work: SimpleQueue[Callable[[], None] | None] | None = None
        with pointing_at(source.file), _as_load_error():
            version = source.versions[-1] if version is None else version
            spec = source.placement(version)
            self._runtime = self._context.run(self._open, spec)
            completed = self._context.run(self._runtime.complete, json.loads(spec.config_json))
            config = with_completion(source.config, config_to_json(completed))
            fill_batching(config)
            self.spec = spec = full_spec(config, spec)
            source.warn(check_settings(config, spec))
            if spec.sequences and spec.sequences.iterative:
                raise LoadError(f"'{spec.name}' reschedules its requests, {_USE_A_SERVER}")
            if spec.decoupled:  # the test reads responses while `execute` still runs
                self._work = SimpleQueue()
                threading.Thread(target=_serve, args=[self._work], daemon=True).start()
            try:
                self._run(lambda: self._runtime.initialize(json.loads(spec.config_json))).result()
            except BaseException:
                self._end_thread()
                raise

    def execute(self, tasks: Sequence[Task]) -> None:
        """A decoupled model has only begun when this returns."""
        self._run(lambda: self._runtime.execute(tasks))

    def finalize(self) -> None:
        try:
            self._run(self._runtime.finalize).result()
        finally:
            self._end_thread()

    def _open(self, spec: ModelSpec) -> Runtime:
        instance = Instance(
            model=spec.name,
            version=spec.version,
            backend=spec.backend,
            folder=str(spec.folder),
            file=str(spec.file),
            name=spec.instances[0].name,
            kind=spec.instances[0].kind,
            device_id=0,
            threads=1,
            user_set_threads=True,  # the process is the test's
            merge_requests=False,
            isolate_failures=False,
            stuck_timeout=spec.stuck_timeout,
            runs_backend_script=spec.runs_backend_script,
        )
        if spec.backend == PYTHON:
            return PythonRuntime(instance, self.services, labels_output=False)
        return open_runtime(instance, self.services)

    def _run(self, step: Callable[[], None]) -> Future[None]:
        done: Future[None] = Future()

        def work() -> None:
            try:
                with self._lock:
                    self._context.run(step)
            except BaseException as error:
                done.set_exception(error)
            else:
                done.set_result(None)

        if self._work:
            self._work.put(work)
        else:
            work()
        return done

    def _end_thread(self) -> None:
        if self._work:
            self._work.put(None)


def _serve(work: SimpleQueue[Callable[[], None] | None]) -> None:
    while step := work.get():
        step()


def _read(path: Path) -> Source:
    if path.is_file() and path.parent.name.isdecimal():
        raise LoadError(f"give the model's folder, {path.parent.parent}")
    [(name, folders), *_] = [*find_models([path], None).items(), ("", [])]
    if folders != [path]:
        raise LoadError(f"{path} is not one model's folder, which has config.pbtxt or 1/model.py")
    source = read_source(name, path, LoadOptions(Hardware(gpus=0, cpu_fallback=True)), None)
    if source.members or source.config.backend in (*HOSTED, TRANSFORMERS):
        kind = "an ensemble" if source.members else f"a {source.config.backend} model"
        raise LoadError(f"'{name}' is {kind}, {_USE_A_SERVER}")
    return source


@contextlib.contextmanager
def _as_load_error() -> Iterator[None]:
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"the model failed to load: {describe(error)}") from error
