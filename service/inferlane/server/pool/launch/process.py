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
from inferlane.server.pool.launch.output import OutputRelay


@dataclass(frozen=True, eq=False)
class Launcher:
    """How workers are started. -u makes prints appear at once; -P hides the working directory."""

    command: tuple[str, ...] = (sys.executable, "-u", "-P", "-m", "inferlane.worker")
    variables: Mapping[str, str] = field(default_factory=lambda: os.environ)
    imports: Sequence[str] = ()  # what a spare worker imports before it has a model
    shared: bool = False  # it holds several lanes
    has_terminal: bool = False  # it shares this process's standard input and output
    cuda_ipc: bool = False  # it may pass device tensors to other workers
    # It asks a fork server for the worker, and later calls back with the pid, or None for exec.
    fork: "Callable[[Launcher, Launch, str, int, Callable[[int | None], None]], None] | None" = None
    is_fork_server: bool = False


class Process:
    """The constructor raises OSError. Messages may be sent at once, even while it is forked."""

    def __init__(
        self,
        launcher: Launcher,
        label: str,
        *,
        arena_fd: int | None,
        region: int,
        exporters_fd: int | None,
        on_exit: Callable[[str], None],
    ) -> None:
        self.pid: int | None = None  # until a fork server has reported it
        self.status: int | None = None  # as `Popen.returncode` has it
        self.exited = asyncio.Event()
        self._launcher = launcher
        self._label = label
        self._on_exit = on_exit
        self._loop = asyncio.get_running_loop()
        self._is_killed = False
        self._popen: subprocess.Popen[bytes] | None = None
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:

            def sockets(kind: socket.SocketKind) -> tuple[socket.socket, int]:
                near, far = socket.socketpair(type=kind)
                return ours.enter_context(near), theirs.enter_context(far).fileno()

            self.channel, channel_fd = sockets(socket.SOCK_STREAM)
            self.fork_socket, fork_fd = sockets(socket.SOCK_DGRAM)
            lifeline_fd, self._lifeline = os.pipe()
            theirs.callback(os.close, lifeline_fd)
            ours.callback(os.close, self._lifeline)
            output, self._output_fd = os.pipe()
            theirs.callback(os.close, self._output_fd)
            ours.callback(os.close, output)

            self._launch = Launch(
                channel_fd,
                fork_fd,
                lifeline_fd,
                arena_fd,
                region,
                launcher.shared,
                launcher.imports,
                launcher.has_terminal,
                exporters_fd,
                launcher.is_fork_server,
            )
            if self._ask_for_fork():
                self._theirs = theirs.pop_all()  # for exec, should the fork fail
            else:
                self._watch(self._exec())
            ours.pop_all()
        self._output = OutputRelay(output, label.rstrip())

    def kill(self) -> None:
        self._is_killed = True
        if self.pid and not self.exited.is_set():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def send_signal(self, number: int) -> None:
        if self.pid and not self.exited.is_set():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def send_link(self, call_id: int, *sockets: socket.socket) -> None:
        """Raises OSError."""
        socket.send_fds(self.fork_socket, [b"%d" % call_id], [s.fileno() for s in sockets])

    def _ask_for_fork(self) -> bool:
        if fork := self._launcher.fork:
            with contextlib.suppress(OSError):
                fork(self._launcher, self._launch, self._label, self._output_fd, self._on_forked)
                return True
        return False

    def _on_forked(self, pid: int | None) -> None:
        with self._theirs:
            try:
                pid = pid or (None if self._is_killed else self._exec())
            except OSError as error:
                self._reap(1, f"could not be started: {error}")
                return
        if pid:
            self._watch(pid)
        else:
            self._reap(-signal.SIGKILL)

    def _exec(self) -> int:
        launcher = self._launcher
        self._popen = subprocess.Popen(
            (*launcher.command, self._label),  # the label is for `ps`
            stdin=None if launcher.has_terminal else subprocess.DEVNULL,
            stdout=None if launcher.has_terminal else self._output_fd,
            stderr=self._output_fd,
            env={**launcher.variables, ENVIRONMENT_KEY: self._launch.dump()},
            pass_fds=self._launch.fds,
            start_new_session=True,  # so that a terminal's Ctrl-C reaches only the front end
        )
        return self._popen.pid

    def _watch(self, pid: int) -> None:
        self.pid = pid
        if self._is_killed:
            self.kill()
        # The socket cannot signal the exit, since a child that the model forked keeps it open.
        threading.Thread(target=self._wait, args=[pid], name=f"wait {pid}", daemon=True).start()

    def _wait(self, pid: int) -> None:
        """It waits for the whole group, of which this process may have adopted some orphans."""
        # Its fork server may have died at the wrong moment, and left it to another parent.
        status = -signal.SIGKILL.value
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-pid, 0))[0] != pid:
                pass
            status = os.waitstatus_to_exitcode(ended[1])
        if self._popen:
            self._popen.returncode = status
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._reap, status)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.waitpid(-pid, 0)

    def _reap(self, status: int, cause: str = "") -> None:
        self.kill()  # whatever the model left running
        os.close(self._lifeline)
        self._output.close()
        self.status = status
        self.exited.set()
        self._on_exit(cause or _describe(status))


def _describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    hint = ", which is how the system ends a process when memory runs out"
    return f"was killed by {name}{hint if name == 'SIGKILL' else ''}"
