"""`--reload` and `--debug` of `inferlane serve`."""

import contextlib
import termios
from collections.abc import Iterator
from typing import Any

import click
from click.core import ParameterSource

from inferlane.cli.options import switch

FLAGS = [
    switch("--reload", default=False, help="Load a model again when one of its files is saved."),
    # Not from the environment, where INFERLANE_DEBUG=1 would be taken for a model's name.
    click.option(
        "--debug",
        metavar="MODEL",
        default="",
        help="Give one instance of this model the terminal, for breakpoint().",
    ),
]


def apply(options: dict[str, Any]) -> None:
    """Change the defaults of other options to suit --reload and --debug."""
    context = click.get_current_context()

    def prefer(name: str, value: object) -> None:
        if context.get_parameter_source(name) is ParameterSource.DEFAULT:
            options[name] = value

    if options["reload"]:
        prefer("model_control_mode", "poll")
        prefer("repository_poll_secs", 1.0)
        prefer("exit_on_error", False)
        if options["model_control_mode"] != "poll":
            raise click.UsageError("--reload follows every model; leave out --model-control-mode")
    if options["debug"]:
        prefer("exit_timeout_secs", 1.0)  # a request at a breakpoint never finishes


@contextlib.contextmanager
def restoring_terminal(options: dict[str, Any]) -> Iterator[None]:
    """Restores the terminal, since a debugger that is killed at its prompt leaves echo off."""
    try:
        modes = termios.tcgetattr(0) if options["debug"] else None
    except termios.error:
        modes = None
    try:
        yield
    finally:
        if modes:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, modes)
