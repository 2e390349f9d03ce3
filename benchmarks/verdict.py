"""Says where inferlane loses, and where the spread leaves that undecided."""

from collections import defaultdict

from benchmarks.measure import Ratio

MIN_ROUNDS = 3


class Verdict:
    """Collects ratios of inferlane's figure over another's.

    A comparison is won or lost only if every round agrees, and there were enough rounds.
    """

    def __init__(self, rounds: int, subject: str = "inferlane") -> None:
        self._rounds, self._subject = rounds, subject
        self._lost: dict[str, list[str]] = defaultdict(list)
        self._undecided: dict[str, list[str]] = defaultdict(list)
        self._count = 0

    def rate(self, case: str, ratio: Ratio) -> Ratio:
        self._add(case, f"rate {ratio}", wins=ratio.low > 1, loses=ratio.high < 1)
        return ratio

    def cost(self, case: str, name: str, ratio: Ratio) -> Ratio:
        self._add(case, f"{name} {ratio}", wins=ratio.high < 1, loses=ratio.low > 1)
        return ratio

    def __str__(self) -> str:
        if not self._count:
            return "\nThere was nothing to compare with."
        if self._rounds < MIN_ROUNDS:
            return f"\nEverything is undecided, since a verdict takes {MIN_ROUNDS} rounds or more."
        if not self._lost and not self._undecided:
            return f"\n{self._subject} wins every comparison in every round."
        text = f"\n{self._subject} loses no comparison in every round."
        if self._lost:
            text = f"\n{self._subject} loses these in every round:\n{_listed(self._lost)}"
        if self._undecided:
            text += f"\n\nThe spread leaves these undecided:\n{_listed(self._undecided)}"
        return text

    def _add(self, case: str, figure: str, *, wins: bool, loses: bool) -> None:
        self._count += 1
        if not wins:
            (self._lost if loses else self._undecided)[case].append(figure)


def _listed(cases: dict[str, list[str]]) -> str:
    return "".join(f"\n- {case}: {', '.join(figures)}" for case, figures in cases.items())
