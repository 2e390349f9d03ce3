"""Forms a batch from the next request of each sequence on one instance."""

from collections.abc import Mapping

from inferlane.core.spec import ModelSpec
from inferlane.server.scheduling.job import Job
from inferlane.server.scheduling.queues.batcher import next_batch
from inferlane.server.scheduling.queues.sequence_inputs import SequenceInputs


class SequenceBatcher:
    def __init__(self, spec: ModelSpec, inputs: SequenceInputs) -> None:
        assert spec.sequences
        assert spec.batching
        self._policy = spec.sequences
        self._batching = spec.batching
        self._inputs = inputs

    def choose(self, slots: Mapping[Job, int], now: float) -> tuple[list[Job], float]:
        """The jobs of the next batch, and when it is due. `slots` is in order of readiness."""
        if not slots:
            return [], now
        if not self._policy.direct:
            candidate = next_batch(slots, self._batching, now)
            assert candidate
            return candidate.jobs, candidate.due
        first = next(iter(slots))
        jobs = [job for job in slots if job.batch_key == first.batch_key]
        if len(jobs) / self._policy.slots >= self._policy.min_utilization:
            return jobs, now
        return jobs, min(job.arrived for job in jobs) + self._batching.max_delay

    def arrange(self, jobs: list[Job], slots: Mapping[Job, int]) -> list[Job]:
        """A `direct` model tells sequences apart by their place, so gaps are filled."""
        if not (jobs and self._policy.direct):
            return jobs
        by_slot = {slots[job]: job for job in jobs}
        return [
            by_slot.get(slot) or Job(self._inputs.filler(jobs[0].request))
            for slot in range(max(by_slot) + 1)
        ]
