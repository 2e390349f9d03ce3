"""Starts workers by forking them from processes that have already made their heavy imports."""

import asyncio
import ctypes
import json
import os
import site
import socket
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from inferlane.ipc.launch import EXIT_CANNOT_FORK, ForkRequest, Launch
from inferlane.server.pool.launch.orphans import Orphans
from inferlane.server.pool.launch.process import Launcher, Process

IS_POSSIBLE = sys.platform == "linux"

# Slow to import, and known to work in a forked child. ONNX Runtime starts a thread, so it is not.
_SHARED = frozenset(
    (
        *("lightgbm", "pandas", "scipy", "sklearn", "tensorflow", "torch"),
        *("torchvision", "transformers", "treelite", "xgboost"),
    )
)
_LABEL = "fork server"
_LABEL_ROOM = 300  # for the label that each worker writes over it
_PR_SET_CHILD_SUBREAPER = 36


def shared_imports(imports: Sequence[str]) -> list[str]:
    """Those of a model's imports that a fork server may make for it."""
    # A file that joblib loads nearly always holds scikit-learn's objects.
    named = ("sklearn" if _package(entry) == "joblib" else entry for entry in imports)
    return [entry for entry in named if _package(entry) in _SHARED]


class ForkServers:
    """There is one for each set of packages, so that no worker holds a package it does not use.

    A worker's parent exits at once. This process is a subreaper for as long as any fork is
    pending, so the worker becomes its child, just like one that is started by exec.
    """

    def __init__(self, idle_seconds: float) -> None:
        self._idle_seconds = idle_seconds
        self._servers: dict[Hashable, Process] = {}
        self._timers: dict[Process, asyncio.TimerHandle] = {}  # for each that is alive
        self._pending: list[Process] = []  # once for each fork
        self._orphans = Orphans()

    def fork(
        self,
        imports: Sequence[str],
        launcher: Launcher,
        launch: Launch,
        label: str,
        output_fd: int,
        done: Callable[[int | None], None],
    ) -> None:
        """With its first argument bound, it is a `Launcher.fork`. Raises OSError."""
        server = self._server_for(imports, launcher)
        request = json.dumps(ForkRequest(launch.dump(), label, imports)).encode()
        reply, their_reply = os.pipe()
        self._note(server, is_pending=True)
        try:
            socket.send_fds(server.fork_socket, [request], [their_reply, output_fd, *launch.fds])
        except OSError:
            os.close(reply)
            self._note(server, is_pending=False)
            raise
        finally:
            os.close(their_reply)
        loop, pid = asyncio.get_running_loop(), bytearray()

        def read() -> None:
            """The pipe ends once the worker is an orphan, or once it is certain that none came."""
            if data := os.read(reply, 32):
                pid.extend(data)
                return
            loop.remove_reader(reply)
            os.close(reply)
            self._note(server, is_pending=False)
            done(int(pid) if pid else None)

        loop.add_reader(reply, read)

    def start(self, launcher: Launcher) -> None:
        """Have the one for models with no heavy imports ready. Raises OSError."""
        self._server_for((), launcher)

    async def close(self) -> None:
        servers = list(self._timers)
        for server in servers:
            server.kill()
        for server in servers:
            await server.exited.wait()

    def _server_for(self, imports: Sequence[str], launcher: Launcher) -> Process:
        packages = frozenset(map(_package, imports))
        if "sklearn" in packages:
            packages -= {"scipy", "pandas"}  # which it imports itself
        key = (packages, frozenset(launcher.variables.items()), _installed())
        server = self._servers.get(key)
        # One that found that it cannot fork is kept, and refuses every request.
        if server is None or server.status not in (None, EXIT_CANNOT_FORK):
            server = self._servers[key] = self._start(launcher)
        return server

    def _start(self, launcher: Launcher) -> Process:
        def on_exit(cause: str) -> None:
            self._timers.pop(server).cancel()
            server.channel.close()
            server.fork_socket.close()

        server = Process(
            replace(launcher, fork=None, is_fork_server=True),
            _LABEL.ljust(_LABEL_ROOM),
            arena_fd=None,
            region=0,
            exporters_fd=None,
            on_exit=on_exit,
        )
        server.fork_socket.setblocking(False)
        self._end_later(server)
        return server

    def _note(self, server: Process, *, is_pending: bool) -> None:
        if is_pending:
            self._pending.append(server)
        else:
            self._pending.remove(server)
            self._orphans.reap_later()
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(bool(self._pending)), 0, 0, 0)
        if server in self._timers:
            self._timers[server].cancel()
            self._end_later(server)

    def _end_later(self, server: Process) -> None:
        def end_if_idle() -> None:
            if server not in self._pending:
                server.kill()

        self._timers[server] = asyncio.get_running_loop().call_later(
            self._idle_seconds, end_if_idle
        )


def _package(entry: str) -> str:
    return entry.replace(":", ".").partition(".")[0]


def _installed() -> tuple[int, ...]:
    """It changes with each `pip install`, after which a new worker must get the new packages."""
    folders = (*site.getsitepackages(), site.getusersitepackages())
    return tuple(os.stat(folder).st_mtime_ns for folder in folders if os.path.isdir(folder))
