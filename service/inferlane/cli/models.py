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
    with remote.inquiry() as inquiry, contextlib.suppress(KeyboardInterrupt):
        source = overview.Overview(inquiry, names)
        looks = _looks(source, interval) if watch else iter([source.look()])
        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                for look in looks:
                    live.update(
                        look if isinstance(look, str) else overview.draw(look), refresh=True
                    )
            return
        for look in looks:
            if isinstance(look, str):
                click.echo(look, err=True)
            elif as_json:
                click.echo(json.dumps(look))
            else:
                console.print(overview.draw(look))


def _looks(source: "Overview", interval: float) -> Iterator["list[Row] | str"]:
    """A server that was there at first may be restarting, so the watch goes on."""
    from inferlane_client import DeadlineExceeded, Unavailable

    yield source.look()
    while True:
        time.sleep(interval)
        try:
            yield source.look()
        except (Unavailable, DeadlineExceeded):
            yield "The server does not answer."
