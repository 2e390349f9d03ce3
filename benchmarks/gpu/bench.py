"""Where a case puts its models and starts its servers: on the GPU, or in a rehearsal."""

import contextlib
import os
import re
import sys
import tempfile
from pathlib import Path

from benchmarks import servers

_ROOT = Path(__file__).parents[2]
ON_GPU = "instance_group { kind: KIND_GPU gpus: 0 }\n"


class Bench(contextlib.ExitStack):
    """In a rehearsal, what the simulated device cannot compute runs on the CPU."""

    def __init__(self, is_rehearsal: bool) -> None:
        super().__init__()
        self.is_rehearsal = is_rehearsal
        self.device = "cpu" if is_rehearsal else "cuda:0"
        self.placement = "instance_group { kind: KIND_CPU }\n" if is_rehearsal else ON_GPU
        self.repository = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._servers: list[servers.Server] = []

    def add(self, name: str, config: str) -> Path:
        """Returns the model's version folder."""
        (folder := self.repository / name / "1").mkdir(parents=True)
        (folder.parent / "config.pbtxt").write_text(config)
        return folder

    def serve(self, *flags: str, can_simulate: bool = False) -> servers.Server:
        def command(ports: list[int], scratch: Path) -> list[str]:
            words = [*servers.v2_command(servers.OURS, ports), str(self.repository), *flags]
            if not (self.is_rehearsal and can_simulate):
                return words
            path = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
            python = ["env", "SIMULATION={}", f"PYTHONPATH={path}", sys.executable]
            return [*python, "-m", "tests.worker.devices.simulated_server", *words[3:]]

        self._servers.append(self.enter_context(servers.running(servers.OURS, command)))
        return self._servers[-1]

    def warnings(self) -> list[str]:
        """A feature that falls back says so in the log, which explains a ratio near 1."""
        logs = "".join(server.log.read_text() for server in self._servers)
        return list(dict.fromkeys(re.findall(r"\b(?:WARNING|ERROR) +(.*)", logs)))
