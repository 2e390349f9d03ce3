"""`inferlane models`."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from inferlane.cli.remote import Remote, calls_a_server

if TYPE_CHECKING:
    from inferlane.cli.overview import Overview, Row


@click.command(short_help="Show a server's models and their figures.")
@click.argument("names", nargs=-1, metavar="[MODEL]...")
@click.option("--watch", is_flag=True, help="Keep showing the figures of the latest interval.")
@click.option(
    "--interval",
    type=click.FloatRange(0.05, 3600),
    default=1.0,
    show_default=True,
    help="Seconds between looks, with --watch.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON: one line for each look.")
@calls_a_server
def models(
    remote: Remote, names: tuple[str, ...], watch: bool, interval: float, as_json: bool
) -> None:
    """Show a server's models: state, signature, queue, batch sizes and latency.

    \b
    Examples:
      inferlane models
      inferlane models shout --watch --url localhost:9001
    """
    from rich.console import Console
    from rich.live import Live

    from inferlane.cli import overview

    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    with remote.admin() as admin, contextlib.suppress(KeyboardInterrupt):
        source = overview.Overview(admin, names)
        polls = _keep_polling(source, interval) if watch else iter([source.poll()])
        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                for rows in polls:
                    live.update(
                        rows if isinstance(rows, str) else overview.draw(rows), refresh=True
                    )
            return
        for rows in polls:
            if isinstance(rows, str):
                click.echo(rows, err=True)
            elif as_json:
                click.echo(json.dumps(rows))
            else:
                console.print(overview.draw(rows))


def _keep_polling(source: "Overview", interval: float) -> Iterator["list[Row] | str"]:
    """Only the first poll must succeed: later on, the server may just be restarting."""
    from inferlane_client import DeadlineExceeded, Unavailable

    yield source.poll()
    while True:
        time.sleep(interval)
        try:
            yield source.poll()
        except (Unavailable, DeadlineExceeded):
            yield "The server does not answer."
