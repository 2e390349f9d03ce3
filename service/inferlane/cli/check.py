"""`inferlane check`."""

import json
import sys
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any

import click

from inferlane.cli import serve_flags, transformers_flags
from inferlane.cli.checking.findings import Finding, Severity
from inferlane.cli.options import option
from inferlane.core.errors import StartupError, printable
from inferlane.server.observability.log_settings import plain

_COLOURS = {Severity.ERROR: "red", Severity.WARNING: "yellow", Severity.SPEED: "cyan"}
_NOUNS = {Severity.SPEED: "speed hint"}


@click.command(short_help="Report every problem in a repository.")
@click.argument(
    "paths",
    nargs=-1,
    required=True,
    metavar="PATH...",
    type=click.Path(exists=True, path_type=Path),
)
@click.option("--load", is_flag=True, help="Also initialize and warm up the models.")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
@option("--model-name", help="As for `inferlane serve`, like the next three.")
@option("--model-config-name", default="")
@option("--model-class-name", default="")
@option("--script-args", default="")
@serve_flags.BACKEND_DIRECTORY
@transformers_flags.TRUST_REMOTE_CODE
@transformers_flags.SETTING
def check(paths: tuple[Path, ...], load: bool, as_json: bool, **options: Any) -> None:
    """Report every problem in a repository, a model's folder or a script, without serving it.

    It also points out lost speed. No model's code runs without --load. The exit status is 1 if
    there is an error.

    \b
    Example:
      inferlane check models/ --load
    """
    from inferlane.cli.checking.report import check_models
    from inferlane.server.pool.launch.gpus import count_gpus
    from inferlane.server.repository.config.defaults import Hardware
    from inferlane.server.repository.discovery.source import LoadOptions
    from inferlane.server.repository.repository import Control

    settings = LoadOptions(
        Hardware(count_gpus(), cpu_fallback=True),
        renamed=bool(options["model_name"]),
        config_name=options["model_config_name"],
        class_name=options["model_class_name"],
        script_args=options["script_args"],
        transformers_settings=transformers_flags.read(options),
        backend_directory=options["backend_directory"],
    )
    try:
        models = check_models(Control(paths, options["model_name"]), settings, load=load)
    except StartupError as error:
        raise click.ClickException(str(error)) from None
    if not models:
        raise click.ClickException(f"there is no model in {' or '.join(map(str, paths))}")
    findings = [finding for each in models.values() for finding in each]
    counts = Counter(finding.severity for finding in findings)
    if as_json:
        click.echo(json.dumps({"models": [*models], "findings": [f._asdict() for f in findings]}))
    else:
        for finding in findings:
            click.echo(_shown(finding))
        found = [_count(counts[kind], _NOUNS.get(kind, kind)) for kind in Severity if counts[kind]]
        click.echo(f"{_count(len(models), 'model')} checked: {', '.join(found) or 'no problems'}")
    sys.exit(bool(counts[Severity.ERROR]))


def _shown(finding: Finding) -> str:
    def safe(text: str) -> str:
        return "\n".join(map(plain, printable(text).split("\n")))

    place = finding.file + (f":{finding.line}" if finding.line else "")
    severity = click.style(finding.severity, _COLOURS.get(finding.severity), bold=True)
    detail = "\n" + textwrap.indent(safe(finding.detail), "    ") if finding.detail else ""
    return f"{safe(place)}: {severity}: {safe(finding.message)}{detail}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
