"""The queue of a model that batches by length."""

import logging

from inferlane.core.spec import BatchPolicy
from inferlane.server.model_log import log_for_model
from inferlane.server.scheduling.executor import Executor
from inferlane.server.scheduling.job import Job
from inferlane.server.scheduling.queues.batcher import Candidate
from inferlane.server.scheduling.queues.length_batcher import next_padded_batch, next_text_batch
from inferlane.server.scheduling.queues.priority import PriorityQueue, runnable


class LengthQueue(PriorityQueue):
    """Requests wait as in any other queue. Only the choice of the next batch differs."""

    _has_warned = False

    def _next_batch(
        self, executor: Executor, policy: BatchPolicy, now: float
    ) -> Candidate[Job] | None:
        lengths, worker = self._spec.lengths, executor.instance.worker
        assert lengths
        budget = lengths.budget(executor.instance.placement.kind)
        if lengths.padding is None:
            return next_text_batch(runnable(self, worker), policy, budget, now)
        ranks = (runnable(rank, worker) for rank in self._ranks())
        in_order = self._spec.queue.preserve_ordering
        candidate = next_padded_batch(ranks, policy, budget, now, in_order=in_order)
        if candidate and candidate.jobs[0].length > budget and not self._has_warned:
            self._has_warned = True  # the default suits text, and audio is far longer
            log_for_model(
                self._spec.name,
                logging.WARNING,
                f"a request of length {candidate.jobs[0].length} runs alone, since a batch holds "
                f"{budget} positions; to batch such requests, raise inferlane.max_batch_tokens",
            )
        return candidate
