"""The flags that give settings to transformers models, which often have no config."""

from typing import Any

import click

from inferlane.cli.options import option, switch
from inferlane.core.errors import ConfigError

_PREFIX = "inferlane."


def _parse(ctx: click.Context, param: click.Parameter, words: tuple[str, ...]) -> dict[str, str]:
    if not words:
        return {}
    from inferlane.server.repository.config import settings, text_models

    values = {}
    for word in words:
        key, _, value = map(str.strip, word.partition("="))
        if not (key and value and word.isprintable()):
            raise click.BadParameter(f"give KEY=VALUE, such as dtype=bfloat16, got {word[:80]!r}")
        values[_PREFIX + key.lower().removeprefix(_PREFIX).replace("-", "_")] = value
    config = text_models.with_settings(values)
    try:
        text_models.check_text_settings(config)
        for unknown in settings.unknown_settings(config):
            raise unknown
    except ConfigError as error:
        raise click.BadParameter(str(error)) from None
    return values


TRUST_REMOTE_CODE = switch(
    "--trust-remote-code", default=False, help="Run the Python files of transformers models."
)
SETTING = option(
    "--transformers-setting",
    multiple=True,
    callback=_parse,
    metavar="KEY=VALUE",
    help="An inferlane.* setting, such as dtype=bfloat16, for each transformers model whose "
    "config lacks it. May be repeated.",
)


def read(options: dict[str, Any]) -> dict[str, str]:
    trust = {_PREFIX + "trust_remote_code": "true"} if options["trust_remote_code"] else {}
    return {**options["transformers_setting"], **trust}
