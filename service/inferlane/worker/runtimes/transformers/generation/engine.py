"""The thread that runs one step after another, for all the requests of an instance."""

import threading
import time

import torch

from inferlane.core.errors import Code, InferenceError
from inferlane.core.statistics import Usage
from inferlane.worker.runtimes.base import Services
from inferlane.worker.runtimes.failures import batch_failure, log_failure
from inferlane.worker.runtimes.transformers.generation.decoder import Decoder
from inferlane.worker.runtimes.transformers.generation.scheduler import Chunk, Scheduler
from inferlane.worker.runtimes.transformers.generation.sequence import Sequence

_RETRY_SECONDS = 0.05  # for a finished answer whose client has no room
_CANCELLED = InferenceError(Code.CANCELLED, "the request was cancelled")


class Engine:
    """The lane's thread adds sequences, and the engine's own thread does all the rest.

    `_changed` guards the scheduler. It is never held while the model runs.
    """

    def __init__(
        self, decoder: Decoder, scheduler: Scheduler[Sequence], name: str, services: Services
    ) -> None:
        self._decoder = decoder
        self._scheduler = scheduler
        self._name = name
        self._services = services
        self._changed = threading.Condition()
        self._unsent: list[Sequence] = []  # finished, and out of the cache
        self._is_closed = False

    def add(self, sequence: Sequence) -> None:
        """Returns once the sequence runs or has ended.

        The lane takes no other request until then, so the rest wait in the model's queue, where
        its bound, priorities and timeouts apply.
        """
        with self._changed:
            self._scheduler.add(sequence)
            self._changed.notify_all()
            self._changed.wait_for(lambda: sequence not in self._scheduler.waiting)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    @torch.inference_mode()
    def run(self) -> None:
        scheduler = self._scheduler
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: scheduler.running or self._is_closed,
                    _RETRY_SECONDS if self._unsent else None,
                )
                if self._is_closed:
                    return
                had_work = bool(scheduler.running)
            for sequence in self._cancelled():
                self._end(sequence, _CANCELLED)
            with self._changed:
                chunks = scheduler.next_step()
            usage = self._step(chunks) if chunks else Usage()
            unsent, self._unsent = self._unsent, [each for each in self._unsent if not _send(each)]
            if had_work or chunks or len(unsent) != len(self._unsent):
                self._report(usage)

    def _cancelled(self) -> list[Sequence]:
        with self._changed:
            return [sequence for sequence in self._scheduler if sequence.task.is_cancelled()]

    def _step(self, chunks: dict[Sequence, Chunk]) -> Usage:
        sequences = list(chunks)
        try:
            logits = self._decoder.step(list(chunks.values()))
        except Exception as error:
            self._fail(sequences, error)
            return Usage()
        prompt_tokens, firsts, gaps, now = 0, [], [], time.monotonic()
        for index, row in logits.items():
            sequence = sequences[index]
            if sequence.generated:
                gaps.append(now - sequence.last_token_at)
            else:
                firsts.append(now - sequence.last_token_at)
                prompt_tokens += sequence.prompt_length
            sequence.last_token_at = now
            try:
                self._advance(sequence, row)
            except Exception as error:
                self._fail([sequence], error)
        return Usage(prompt_tokens, 0, len(logits), tuple(firsts), tuple(gaps))

    def _advance(self, sequence: Sequence, logits: torch.Tensor) -> None:
        sequence.add(sequence.sampler.choose(logits))
        if sequence.finish_reason:
            self._remove(sequence)
            self._unsent.append(sequence)
        else:
            sequence.send()

    def _report(self, usage: Usage) -> None:
        """The step's responses leave with this, in one write."""
        with self._changed:
            running, used = len(self._scheduler.running), self._scheduler.used
        state = usage._replace(running=running, cache_bytes=used * self._decoder.token_bytes)
        self._services.report_usage(state, flush=True)

    def _fail(self, sequences: list[Sequence], error: Exception) -> None:
        log_failure(self._services, "a step", error, [sequence.task for sequence in sequences])
        for sequence in sequences:
            self._end(sequence, batch_failure(self._name, error))

    def _end(self, sequence: Sequence, error: InferenceError) -> None:
        self._remove(sequence)
        sequence.task.respond(None, error=error)

    def _remove(self, sequence: Sequence) -> None:
        with self._changed:
            self._scheduler.remove(sequence)
            self._changed.notify_all()


def _send(finished: Sequence) -> bool:
    """Returns whether its request has ended."""
    if not finished.task.is_cancelled():
        return finished.send()
    finished.task.respond(None, error=_CANCELLED, flush=False)
    return True
