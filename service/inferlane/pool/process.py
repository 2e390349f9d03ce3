"""Starts a worker process and reports its end."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from inferlane.ipc.launch import ENVIRONMENT_KEY, Launch
from inferlane.pool.output import OutputRelay


@dataclass(frozen=True, eq=False)
class Launcher:
    """How workers are started. -u makes prints appear at once; -P hides the working directory."""

    command: tuple[str, ...] = (sys.executable, "-u", "-P", "-m", "inferlane.worker")
    variables: Mapping[str, str] = field(default_factory=lambda: os.environ)
    imports: Sequence[str] = ()  # that a spare worker does ahead
    has_terminal: bool = False  # it shares this process's standard input and output


class Process:
    def __init__(
        self,
        launcher: Launcher,
        label: str,
        *,
        arena_fd: int | None,
        region: int,
        shared: bool,
        on_exit: Callable[[str], None],
    ) -> None:
        self._on_exit = on_exit
        self._loop = asyncio.get_running_loop()
        self.exited = asyncio.Event()
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:

            def sockets(kind: socket.SocketKind) -> tuple[socket.socket, int]:
                near, far = socket.socketpair(type=kind)
                return ours.enter_context(near), theirs.enter_context(far).fileno()

            self.channel, channel_fd = sockets(socket.SOCK_STREAM)
            self.door, door_fd = sockets(socket.SOCK_DGRAM)
            lifeline_fd, self._lifeline = os.pipe()
            theirs.callback(os.close, lifeline_fd)
            ours.callback(os.close, self._lifeline)
            output, output_fd = os.pipe()
            theirs.callback(os.close, output_fd)
            ours.callback(os.close, output)

            launch = Launch(
                channel_fd,
                door_fd,
                lifeline_fd,
                arena_fd,
                region,
                shared,
                launcher.imports,
                launcher.has_terminal,
            )
            self._process = subprocess.Popen(
                (*launcher.command, label),  # the label is for `ps`
                stdin=None if launcher.has_terminal else subprocess.DEVNULL,
                stdout=None if launcher.has_terminal else output_fd,
                stderr=output_fd,
                env={**launcher.variables, ENVIRONMENT_KEY: launch.dump()},
                pass_fds=[f for f in (channel_fd, door_fd, lifeline_fd, arena_fd) if f is not None],
                start_new_session=True,  # so that a terminal's Ctrl-C reaches only the front end
            )
            ours.pop_all()
        self.pid = self._process.pid
        self._output = OutputRelay(output, label)
        # The socket cannot tell: a child that the model forked keeps it open.
        threading.Thread(target=self._wait, name=f"wait {self.pid}", daemon=True).start()

    def kill(self) -> None:
        if not self.exited.is_set():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def send_signal(self, number: int) -> None:
        if not self.exited.is_set():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _wait(self) -> None:
        status = self._process.wait()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._reap, status)

    def _reap(self, status: int) -> None:
        self.kill()  # whatever the model left running
        os.close(self._lifeline)
        self._output.close()
        self.exited.set()
        self._on_exit(_describe(status))


def _describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    hint = ", which is how the system ends a process when memory runs out"
    return f"was killed by {name}{hint if name == 'SIGKILL' else ''}"
