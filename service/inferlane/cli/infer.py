"""`inferlane infer`."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import click

from inferlane.cli.remote import Remote, calls_a_server

if TYPE_CHECKING:
    from inferlane_client import Outputs, RemoteModel


@click.command(short_help="Call a served model.")
@click.argument("model", metavar="MODEL[/VERSION]")
@click.argument("inputs", nargs=-1, metavar="NAME=VALUE...")
@click.option(
    "-p",
    "--parameter",
    "parameters",
    multiple=True,
    metavar="KEY=VALUE",
    help="A request parameter, such as sequence_id=7. May be repeated.",
)
@click.option(
    "-o", "--output", "outputs", multiple=True, metavar="NAME", help="Ask for only these outputs."
)
@click.option("--json", "as_json", is_flag=True, help="Print each response as one line of JSON.")
@calls_a_server
def infer(
    remote: Remote,
    model: str,
    inputs: tuple[str, ...],
    parameters: tuple[str, ...],
    outputs: tuple[str, ...],
    as_json: bool,
) -> None:
    """Call a served model, and print each response as it arrives.

    A VALUE is text, JSON, or @FILE: a .npy array, a .json file, an image, or any bytes for a string
    input. @- is standard input, and @@ starts text with an @. A missing batch axis is added.

    \b
    Examples:
      inferlane infer shout TEXT='hello there'
      inferlane infer add X='[[1, 2]]' Y=@y.npy --json
      inferlane infer classify IMAGE=@cat.jpg
    """
    from inferlane.cli import printing, values
    from inferlane_client import InvalidRequest

    given = values.pairs(inputs, "NAME=VALUE")
    settings = {k: values.scalar(v) for k, v in values.pairs(parameters, "KEY=VALUE").items()}
    with remote.model(model) as served:
        tensors = {name: values.read(name, text, served.metadata) for name, text in given.items()}
        configured = served.options(parameters=settings, outputs=outputs or None)

        def show(inputs: Mapping[str, Any]) -> None:
            for response in _call(configured, inputs):
                click.echo(printing.as_json(response) if as_json else printing.as_text(response))

        try:
            show(tensors)
        except InvalidRequest as error:
            if not (texts := values.refused_as_not_text(str(error), given)):
                raise
            show(tensors | texts)  # the first call was refused before the model ran


def _call(model: "RemoteModel", inputs: Mapping[str, Any]) -> Iterator["Outputs"]:
    from inferlane_client import Unsupported

    try:
        yield model.infer(inputs)
    except Unsupported as error:
        if "decoupled" not in str(error):  # metadata does not say whether a model streams
            raise
        with model.session() as session:
            session.submit(inputs)
            session.finish()
            yield from (each for each in session if each or not each.final)
