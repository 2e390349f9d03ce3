"""The machine's CPU and memory, as Triton reports them."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from inferlane.core.model_metrics import Kind
from inferlane.server.observability.metrics.exposition import Metric


class CpuMetrics:
    def __init__(self) -> None:
        self._ticks = (0, 0)  # busy, and all
        self._utilization = 0.0

    def metrics(self) -> Iterator[Metric]:
        with contextlib.suppress(OSError):  # there is no /proc
            self._measure()
            text = Path("/proc/meminfo").read_text()
            memory = {key: int(size) << 10 for key, size in re.findall(r"(\w+):\s+(\d+) kB", text)}
            total = memory["MemTotal"]
            used = total - memory.get("MemAvailable", memory["MemFree"])
            busy = "The share of CPU time that was used since the last scrape"
            yield gauge("nv_cpu_utilization", busy, self._utilization)
            yield gauge("nv_cpu_memory_total_bytes", "The machine's memory", total)
            yield gauge("nv_cpu_memory_used_bytes", "The machine's memory that is in use", used)

    def _measure(self) -> None:
        fields = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
        busy, total = sum(fields) - fields[3] - fields[4], sum(fields)  # less idle and iowait
        if total > self._ticks[1]:
            share = (busy - self._ticks[0]) / (total - self._ticks[1])
            self._utilization, self._ticks = min(max(share, 0.0), 1.0), (busy, total)


def gauge(name: str, description: str, value: float) -> Metric:
    return Metric(name, Kind.GAUGE, description, [({}, value)])
