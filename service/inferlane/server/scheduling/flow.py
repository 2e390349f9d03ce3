"""The server's end of the window that a worker keeps for each request's responses."""

from inferlane.core.request import Pauser
from inferlane.ipc.messages import WINDOW_BYTES


class Flow:
    """Decides when the worker gets credit for the responses that have arrived.

    Credit is withheld while a window further on is closed: the consumer's, or that of
    `preserve_ordering`. The worker's window then closes too, and the model's `send` waits.
    """

    __slots__ = ("_extension", "_received", "credited", "is_out_of_turn", "paused_by")

    def __init__(self) -> None:
        self.paused_by: Pauser | None = None
        self.is_out_of_turn = False  # too many of its responses wait for earlier requests
        self.credited = 0
        self._received = 0  # and not yet credited
        self._extension = 0

    @property
    def is_blocked(self) -> bool:
        """Whether `send` may be waiting for credit. It is given half a window at a time."""
        return self._received >= WINDOW_BYTES // 2

    @property
    def waits_for_model(self) -> bool:
        """Whether credit depends on other models' work, and not on a client."""
        return self.paused_by is Pauser.MODEL or (self.is_out_of_turn and not self.paused_by)

    def receive(self, cost: int) -> None:
        self._received += cost

    def set_paused(self, by: Pauser | None) -> bool:
        """Returns whether that is a change."""
        before, self.paused_by = self.paused_by, by
        if before and not by:
            self._extension = 0
        return before is not by

    def set_out_of_turn(self, is_out_of_turn: bool) -> None:
        self.is_out_of_turn = is_out_of_turn

    def extend(self, nbytes: int) -> None:
        """Give this much more credit although it waits for a model."""
        self._extension = nbytes

    def take_credit(self) -> int:
        """The credit to send now, if any."""
        if not self.is_blocked or self.paused_by is Pauser.CLIENT:
            return 0
        if self.waits_for_model:
            if self._extension <= 0:
                return 0
            self._extension -= self._received
        credit, self._received = self._received, 0
        self.credited += credit
        return credit
