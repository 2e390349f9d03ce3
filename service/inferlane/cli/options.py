"""Makes click accept options in the forms that `tritonserver` accepts."""

from collections.abc import Callable
from typing import Any

import click

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

OFF = ("false", "0", "off")
_BOOLEANS = ("true", "1", "on", *OFF)
_SWITCH = "[=BOOL]"


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = {name: option for option in self.params for name in option.opts}
        words: list[str] = []
        rest = iter(zip(args, [*args[1:], ""], strict=False))
        for word, following in rest:
            if word == "--":
                words += [word, *(later for later, _ in rest)]
                break
            name, equals, value = word.partition("=")
            name = _full_name(name, options)
            # A switch takes the next word only if that is a boolean, so that PATH may follow it.
            is_switch = name in options and options[name].metavar == _SWITCH
            if is_switch and not equals and following.lower() not in _BOOLEANS:
                equals, value = "=", "true"
            words.append(name + equals + value)
        return super().parse_args(ctx, words)


class _Option(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        value = super().resolve_envvar_value(ctx)
        # Kubernetes sets INFERLANE_GRPC_PORT=tcp://... if there is a service named inferlane-grpc.
        return None if value and value.startswith("tcp://") else value


def option(*names: str, **settings: Any) -> Decorator:
    variable = "INFERLANE_" + names[0].removeprefix("--").replace("-", "_").upper()
    return click.option(*names, cls=_Option, envvar=variable, show_default=True, **settings)


def switch(name: str, **settings: Any) -> Decorator:
    """A boolean as Triton spells it, `--name=false` or `--name 0`; `--name` alone means true."""
    return option(name, metavar=_SWITCH, **{"type": click.BOOL, **settings})


def _full_name(name: str, options: dict[str, click.Parameter]) -> str:
    """Triton accepts any unambiguous prefix of a flag, and `--model-repo` is in wide use."""
    if name in options or not name.startswith("--"):
        return name
    fits = [full for full in options if full.startswith(name)]
    return fits[0] if len(fits) == 1 else name
