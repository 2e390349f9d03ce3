"""The command group."""

import click

from inferlane import __version__
from inferlane.cli.check import check
from inferlane.cli.graph import graph
from inferlane.cli.infer import infer
from inferlane.cli.models import models
from inferlane.cli.new import new
from inferlane.cli.serve import serve


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="inferlane")
def main() -> None:
    """An inference server for Triton model repositories."""


for command in (new, check, serve, infer, models, graph):
    main.add_command(command)
