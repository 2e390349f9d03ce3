"""The rows of `inferlane models`, and their table."""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from inferlane.core.errors import suggestion
from inferlane.core.spec import show
from inferlane.server.observability.log_settings import plain
from inferlane_client import AdminClient, InvalidRequest, ModelStatus, NotFound

Row: TypeAlias = dict[str, Any]
_Totals: TypeAlias = Counter[str | int]  # an int key is a batch size, and counts such batches


class Overview:
    """Polls a server. Means and batch sizes cover the time since the previous poll, if any."""

    def __init__(self, admin: AdminClient, names: Sequence[str]) -> None:
        self._admin = admin
        self._names = names
        self._previous: dict[tuple[str, str], tuple[float, _Totals]] = {}
        self._has_polled = False

    def poll(self) -> list[Row]:
        index = self._admin.index()
        known = {model.name for model in index}
        for name in () if self._has_polled else self._names:
            if name not in known:
                raise NotFound(f"the server has no model '{name}'{suggestion(name, known)}")
        self._has_polled = True
        return [self._row(model) for model in index if model.name in (self._names or known)]

    def _row(self, model: ModelStatus) -> Row:
        name, version = model.name, model.version
        row: Row = {"name": name, "version": version, "state": model.state, "reason": model.reason}
        if model.state == "READY":
            with contextlib.suppress(NotFound, InvalidRequest):  # it was unloaded meanwhile
                metadata = self._admin.metadata(name, version)
                config = self._admin.config(name, version)
                row |= {
                    "platform": metadata.platform,
                    "streams": config.model_transaction_policy.decoupled,
                    "inputs": [tensor._asdict() for tensor in metadata.inputs],
                    "outputs": [tensor._asdict() for tensor in metadata.outputs],
                    **self._figures(name, version),
                }
        return row

    def _figures(self, name: str, version: str) -> Row:
        statistics = self._admin.statistics(name, version)
        now = time.monotonic()
        totals: _Totals = Counter(dict(statistics.batch_counts.items()))
        totals["requests"], totals["failures"] = statistics.success_count, statistics.failure_count
        totals["ns"], totals["queue_ns"] = statistics.success_ns, statistics.queue_ns
        then, before = self._previous.get((name, version), (None, Counter()))
        self._previous[name, version] = (now, totals)
        recent = totals - before if totals >= before else totals  # the totals began again
        count = recent["requests"]
        return {
            "waiting": statistics.waiting,
            "requests": totals["requests"],
            "failures": totals["failures"],
            "requests_per_second": then and round(count / (now - then), 1),
            "latency_ms": round(recent["ns"] / count / 1e6, 3) if count else None,
            "queue_ms": round(recent["queue_ns"] / count / 1e6, 3) if count else None,
            "batch_sizes": {size: n for size, n in recent.items() if isinstance(size, int)},
        }


def draw(rows: list[Row]) -> Group:
    headings = ("Model", "State", "Signature", "Requests", "Queue", "Batch", "Latency")
    table = Table(
        *(Column(heading, overflow="fold") for heading in headings),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=(0, 1, 0, 0),
    )
    notes = []
    for row in rows:
        label = plain(f"{row['name']}/{row['version']}".rstrip("/"))
        cells = _cells(row) if "inputs" in row else ()
        style = "red" if row["state"] == "UNAVAILABLE" else None
        table.add_row(label, row["state"] or "not loaded", *cells, style=style)
        if reason := row["reason"].partition("\n")[0]:
            notes.append(Text(f"{label}: {plain(reason)}", "yellow"))
    return Group(table if rows else "The server has no models.", *notes)


def _cells(row: Row) -> tuple[str, ...]:
    signature = [
        plain(f"{arrow}{t['name']} {t['datatype']}{show(t['shape'])}")
        for arrow, side in (("", "inputs"), ("=> " if row["streams"] else "-> ", "outputs"))
        for t in row[side]
    ]
    sizes = row["batch_sizes"]
    mean = sum(size * n for size, n in sizes.items()) / (sum(sizes.values()) or 1)
    return (
        "\n".join(signature),
        _lines(
            ("{}", row["requests"]),
            ("{:.0f}/s", row["requests_per_second"]),
            ("{} failed", row["failures"] or None),
        ),
        _lines(("{}", row["waiting"]), ("{:.1f} ms", row["queue_ms"])),
        _lines(("mean {:.1f}", mean or None), ("max {}", max(sizes, default=None))),
        _lines(("{:.1f} ms", row["latency_ms"])),
    )


def _lines(*figures: tuple[str, float | None]) -> str:
    return "\n".join(form.format(value) for form, value in figures if value is not None) or "-"
