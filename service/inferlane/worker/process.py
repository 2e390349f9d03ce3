"""Prepares the process for model code, and makes it end when the front end does."""

import faulthandler
import os
import signal
import sys
import threading

from inferlane.core.allocator import keep_large_blocks
from inferlane.ipc.launch import STACKS_SIGNAL, Launch, die_with_parent

EXIT_DEVICE_FAULT = 70

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def prepare(launch: Launch) -> None:
    for fd in (launch.channel_fd, launch.fork_fd, launch.lifeline_fd, launch.arena_fd):
        if fd is not None:
            os.set_inheritable(fd, False)
    die_with_parent(launch.lifeline_fd)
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


def _leave_stopping_to_front_end() -> None:
    """systemd signals every process at once, and accepted requests must still finish."""

    def ignore(number: int, frame: object) -> None:
        """Not SIG_IGN, which the model's child processes would inherit."""

    forking = threading.local()

    def block() -> None:
        """Hold signals until the child has its default handlers. `Pool` may end it at once."""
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
