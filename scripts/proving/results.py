"""Judges a part by what it recorded."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

PASSED, REHEARSED, NOT_REHEARSED = "passed", "rehearsed", "not rehearsed: it ran no test"
_PYTEST_FOUND_NOTHING = 5


@dataclass
class Result:
    """A record has a `test`, its `outcome` and a `reason`. A benchmark's may have a `figure`."""

    is_simulated: bool
    records: list[dict[str, Any]] = field(default_factory=list)
    exit_status: int | None = 0  # None if its time ran out
    used_gpu: bool = False
    seconds: float = 0.0

    @property
    def tests(self) -> list[dict[str, Any]]:
        """The last record of each, unless it has failed before."""
        last: dict[str, dict[str, Any]] = {}
        for record in self.records:
            if last.get(record["test"], {}).get("outcome") != "failed":
                last[record["test"]] = record
        return list(last.values())

    @property
    def counts(self) -> Counter[str]:
        return Counter(test["outcome"] for test in self.tests)

    @property
    def verdict(self) -> str:
        counts = self.counts
        if self.exit_status is None:
            return "FAILED: its time ran out"
        if counts["failed"]:
            return "FAILED"
        if counts["missed"] and not counts["not finished"]:
            return "MISSED a target"
        if counts["not finished"] or self.exit_status not in (0, _PYTEST_FOUND_NOTHING):
            return f"FAILED: it broke off with status {self.exit_status}"
        if not counts["passed"]:
            return NOT_REHEARSED if self.is_simulated else "FAILED: it ran no test"
        if self.is_simulated:
            return REHEARSED
        return PASSED if self.used_gpu else "FAILED: it used no GPU"
