"""The bound on the tensors that wait between an ensemble's steps."""

from inferlane.core.spec import ModelSpec
from inferlane.server.scheduling.admission import too_many_bytes


class Budget:
    """Counts the steps' outputs that no queue has yet, for all of an ensemble's requests.

    They wait for the other inputs of a later step, for room in the later stages, or for their turn
    to be delivered. A request may add to them only while the other requests hold less than the
    limit. Its own are bounded by the graph and by its streams' windows, so a lone request is never
    refused, however large its tensors are.
    """

    def __init__(self, spec: ModelSpec) -> None:
        self.limit = spec.queue.max_bytes
        self._spec = spec
        self._nbytes = 0

    def check(self, own: int = 0) -> None:
        """Raises InferenceError if a request that holds `own` bytes may take no more."""
        if self._nbytes - own >= self.limit:
            raise too_many_bytes(self._spec, self._nbytes, "tensors between its steps")

    def add(self, nbytes: int) -> None:
        self._nbytes += nbytes
