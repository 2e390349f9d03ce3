"""Runs one part in a process of its own, within a time limit."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from proving import ROOT
from proving.machine import GpuWatch
from proving.parts import Part, files_of
from proving.results import Result

_SOURCE = ("service", "generated", "clients/python", "scripts", ".")
_GRACE_SECONDS = 5


@dataclass(frozen=True)
class Runner:
    packages: Path  # where the kit is installed
    log: IO[str]
    limit: float
    is_simulated: bool

    def run(self, part: Part) -> Result:
        print(f"\n======== {part.name}: {part.about}", file=self.log, flush=True)
        with tempfile.NamedTemporaryFile("r") as records:
            if not (command := self._command(part)):
                return Result(self.is_simulated)
            command += [f"--records={records.name}", *["--simulated"] * self.is_simulated]
            watch = None if self.is_simulated else GpuWatch()
            start = time.monotonic()
            status = self._wait(command, watch.look if watch else lambda: None)
            # A process that was killed may have left half a line.
            lines = [json.loads(line) for line in records if line.endswith("\n")]
        used_gpu = bool(watch and watch.saw_use)
        return Result(self.is_simulated, lines, status, used_gpu, time.monotonic() - start)

    def _command(self, part: Part) -> list[str]:
        if part.benchmarks:
            return [sys.executable, "-m", "benchmarks.gpu", *part.benchmarks]
        if not (files := files_of(part, ROOT)):
            return []
        plugins = ["--disable-plugin-autoload", "-ppytest_timeout", "-pproving.plugin"]
        options = ["-pno:cacheprovider", "--continue-on-collection-errors", "--tb=short", "-v"]
        return [sys.executable, "-m", "pytest", *plugins, *options, *files]

    def _wait(self, command: list[str], look: Callable[[], None]) -> int | None:
        """The exit status, or None if the time ran out."""
        import psutil  # from the kit

        path = [str(self.packages), *(str(ROOT / folder) for folder in _SOURCE)]
        path += filter(None, [os.environ.get("PYTHONPATH")])
        settings = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTEST_ADDOPTS": ""}
        deadline = time.monotonic() + self.limit
        process = psutil.Popen(
            command,
            cwd=ROOT,
            env={**os.environ, **settings, "PYTHONPATH": os.pathsep.join(path)},
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=subprocess.STDOUT,
        )
        started: set[Any] = {process}
        try:
            while time.monotonic() < deadline:
                with contextlib.suppress(psutil.TimeoutExpired):
                    return process.wait(0.5)
                started.update(process.children(recursive=True))
                look()
            process.send_signal(signal.SIGINT)  # pytest then prints what has failed so far
            psutil.wait_procs([process], _GRACE_SECONDS)
            return None
        finally:
            # A server that is left over would hold GPU memory through the parts that follow.
            for each in started:
                with contextlib.suppress(psutil.Error):
                    each.kill()
