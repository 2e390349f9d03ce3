"""What a model asks of the server, apart from calling another model."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from inferlane.core.errors import InferenceError, describe
from inferlane.core.model_metrics import Families, Family, Kind
from inferlane.core.request import Catalog
from inferlane.ipc import messages as m
from inferlane.server.pool.channel import Channel


class Services:
    """Those of one process: a worker, or a child that it forked."""

    def __init__(self, channel: Channel, catalog: Catalog, metrics: Families) -> None:
        self._channel = channel
        self._catalog = catalog
        self._metrics = metrics
        self._families: dict[int, Family] = {}  # keeps them alive
        self._questions: set[asyncio.Future[Any]] = set()

    def handle(self, message: m.Message) -> None:
        catalog, families = self._catalog, self._metrics.by_name
        match message:
            case m.UpdateSeries(name, labels, value, replace):
                if family := families.get(name):
                    family.update(labels, value, replace)
            case m.OpenSeries(name, labels, bounds):
                if family := families.get(name):
                    family.open(labels, bounds)
            case m.ReadSeries(question_id, name, labels):
                family = families.get(name)
                self._answer(question_id, family.read(labels) if family else 0.0)
            case m.DeclareFamily():
                self._declare(message)
            case m.ForgetFamily(declaration):
                self._families.pop(declaration, None)
            case m.AskReady(question_id, model, version):
                self._answer_later(question_id, catalog.is_model_ready(model, version))
            case m.Load(question_id, caller, model, config, files):
                self._answer_later(question_id, catalog.load(model, config, files, caller=caller))
            case m.Unload(question_id, caller, model, dependents):
                self._answer_later(question_id, catalog.unload(model, dependents, caller=caller))
            case _:
                raise TypeError(f"the front end cannot handle {type(message).__name__}")

    def close(self) -> None:
        self._families.clear()
        for task in self._questions:
            task.cancel()

    def _declare(self, message: m.DeclareFamily) -> None:
        question_id, name, description, kind = message
        try:
            self._families[question_id] = self._metrics.declare(name, description, Kind(kind))
        except InferenceError as error:
            self._answer(question_id, None, error.message)
        else:
            self._answer(question_id, question_id)

    def _answer(self, question_id: int, value: object, error: str | None = None) -> None:
        self._channel.send(m.Answer(question_id, value, error))

    def _answer_later(self, question_id: int, work: Awaitable[Any]) -> None:
        def answer(task: "asyncio.Future[Any]") -> None:
            self._questions.discard(task)
            error = None if task.cancelled() else task.exception()
            if task.cancelled():
                self._answer(question_id, None, "the server is stopping")
            elif error:
                text = error.message if isinstance(error, InferenceError) else describe(error)
                self._answer(question_id, None, text)
            else:
                self._answer(question_id, task.result())

        task = asyncio.ensure_future(work)
        self._questions.add(task)
        task.add_done_callback(answer)
