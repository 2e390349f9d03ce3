"""What the command line asks of a suite."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import Schedule
from benchmarks.workloads import Workload


class Run(NamedTuple):
    schedule: Schedule
    peers: list[str]
    scratch: Path
    only: str
    chart: Path | None
    startup_repository: Path | None
    text_servers: list[str]
    front_ends: int
    measures: list[str]
    baseline: str

    def chosen(self, workloads: Mapping[str, Workload]) -> dict[str, Workload]:
        found = {name: workload for name, workload in workloads.items() if self.only in name}
        if not found:
            print(f"\nNo workload has {self.only!r} in its name. They are: {'; '.join(workloads)}")
        return found
