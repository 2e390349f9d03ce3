"""Makes the process a good home for model code, and a short-lived orphan."""

import contextlib
import faulthandler
import fcntl
import os
import signal
import sys
import threading

from inferlane.core.allocator import keep_large_blocks
from inferlane.ipc.launch import STACKS_SIGNAL, Launch

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def prepare(launch: Launch) -> None:
    for fd in (launch.channel_fd, launch.door_fd, launch.lifeline_fd, launch.arena_fd):
        if fd is not None:
            os.set_inheritable(fd, False)
    _die_with_front_end(launch.lifeline_fd)
    _leave_stopping_to_front_end()
    faulthandler.enable()
    faulthandler.register(STACKS_SIGNAL)
    keep_large_blocks(for_all_threads=launch.shared)
    sys.argv = [""]  # as on Triton; models hand it to unittest and argparse
    if not launch.has_terminal and not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _pass_breakpoint


def _pass_breakpoint(*arguments: object, **options: object) -> None:
    caller = sys._getframe(1)
    place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
    print(f"passing the breakpoint() at {place}; to stop there, serve with --debug MODEL")


def end_process_group() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)


def _die_with_front_end(lifeline_fd: int) -> None:
    """Have the kernel kill this process and its children when the pipe's other end closes.

    That needs no help from the interpreter, which a model may have stuck. Elsewhere than on
    Linux, the closing of the channel does the same for a worker that still runs Python.
    """
    if hasattr(fcntl, "F_SETSIG"):
        with contextlib.suppress(OSError):
            fcntl.fcntl(lifeline_fd, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline_fd, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(lifeline_fd, fcntl.F_SETFL, os.O_ASYNC)


def _leave_stopping_to_front_end() -> None:
    """systemd signals every process at once, and accepted requests must still finish."""

    def ignore(number: int, frame: object) -> None:
        """Not SIG_IGN, which the model's child processes would inherit."""

    forking = threading.local()

    def block() -> None:
        """Or a child that is terminated at once, as by `Pool.__exit__`, would still ignore it."""
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) is ignore:
                signal.signal(number, signal.SIG_DFL)
        unblock()

    for number in _STOP_SIGNALS:
        signal.signal(number, ignore)
        signal.siginterrupt(number, False)  # native code may not expect EINTR
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)
