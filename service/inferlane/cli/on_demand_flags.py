"""The limits of `--model-control-mode=on-demand`."""

import re
from typing import Any

import click

from inferlane.cli.options import option

_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) ?(?:([kmgt])(i?))?b?")


def _bytes(ctx: click.Context, param: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if found := _SIZE.fullmatch(text.strip().lower()):
        power = " kmgt".index(found[2] or " ")
        if nbytes := int(float(found[1]) * (1024 if found[3] else 1000) ** power):
            return nbytes
    raise click.BadParameter(f"give a size above 0, such as 500MB or 4GiB, got {text[:80]!r}")


FLAGS = [
    option(
        "--max-loaded-models",
        type=click.IntRange(min=1),
        metavar="N",
        help="On demand, the most models that are loaded at once. Ensembles do not count.",
    ),
    option(
        "--max-loaded-bytes",
        callback=_bytes,
        metavar="SIZE",
        help="On demand, the memory that the loaded models may take together, such as 4GiB.",
    ),
    option(
        "--model-idle-secs",
        type=click.FloatRange(min=0, min_open=True),
        help="On demand, unload a model that has had no request for this long.",
    ),
]


def review(options: dict[str, Any]) -> None:
    for name in ("max_loaded_models", "max_loaded_bytes", "model_idle_secs"):
        if options[name] and options["model_control_mode"] != "on-demand":
            flag = name.replace("_", "-")
            raise click.UsageError(f"--{flag} needs --model-control-mode=on-demand")
