"""A pytest plugin that chooses the GPU tests, and records each outcome as soon as it is known."""

import json
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--records", type=Path)
    parser.addoption("--simulated", action="store_true")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Recorder(config.getoption("records")))


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """A rehearsal runs the other cases of each GPU test: on the simulated device, or the CPU."""
    chosen = [item for item in items if item.get_closest_marker("gpu")]
    if config.getoption("simulated"):
        wanted = set(map(_function, chosen))
        twins = [item for item in items if _function(item) in wanted and item not in chosen]
        rehearsed = set(map(_function, twins))
        chosen = [item for item in chosen if _function(item) not in rehearsed]
        for item in chosen:
            item.add_marker(pytest.mark.skip("it needs a real GPU"))
        chosen += twins
    items[:] = chosen


def _function(item: pytest.Item) -> str:
    return item.nodeid.partition("[")[0]


class Recorder:
    def __init__(self, file: Path) -> None:
        self._file = file

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            self._write(item.nodeid, "not finished", "")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._write(report.nodeid, report.outcome, _reason(report))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._write(report.nodeid, report.outcome, _reason(report))

    def _write(self, test: str, outcome: str, reason: str) -> None:
        with self._file.open("a") as file:
            print(json.dumps({"test": test, "outcome": outcome, "reason": reason}), file=file)


def _reason(report: pytest.CollectReport | pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    if crash := getattr(report.longrepr, "reprcrash", None):
        return str(crash.message)
    return report.longreprtext.rpartition("\n")[2].removeprefix("E ").strip()
