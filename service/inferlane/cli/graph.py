"""`inferlane graph`."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from inferlane.cli.remote import Remote, calls_a_server
from inferlane.core.errors import LoadError

if TYPE_CHECKING:
    from inferlane_protocol.model_config_pb2 import ModelConfig

_SHAPES = {"input": "([{}])", "step": "[{}]", "output": "([{}])", "missing": "{{{{{}}}}}"}


@click.command(short_help="Draw an ensemble as Mermaid.")
@click.argument("model", metavar="MODEL[/VERSION]|FOLDER")
@click.option("--json", "as_json", is_flag=True, help="Print the nodes and edges as JSON.")
@calls_a_server
def graph(remote: Remote, model: str, as_json: bool) -> None:
    """Draw an ensemble as Mermaid, from a server or from the ensemble's folder.

    \b
    Examples:
      inferlane graph word_lengths
      inferlane graph examples/quickstart/word_lengths > pipeline.mmd
    """
    config = _config(remote, model)
    if not config.ensemble_scheduling.step:
        raise click.ClickException(f"'{model}' is not an ensemble, so it has no steps to draw")
    drawing = _nodes_and_edges(config)
    click.echo(json.dumps(drawing) if as_json else _mermaid(drawing))


def _config(remote: Remote, model: str) -> "ModelConfig":
    from inferlane.server.repository.config.file import CONFIG_NAME, ConfigFile

    name, _, version = model.partition("/")
    if (Path(model) / CONFIG_NAME).exists():
        try:
            return ConfigFile.read(Path(model)).parse()
        except LoadError as error:
            raise click.ClickException(str(error)) from None
    if "/" in model and not version.isdecimal():
        raise click.ClickException(f"there is no {Path(model) / CONFIG_NAME}")
    with remote.admin() as admin:
        return admin.config(name, version)


def _nodes_and_edges(config: "ModelConfig") -> dict[str, list[dict[str, str]]]:
    """Works for a wrongly wired ensemble too, since that is when a drawing helps most."""
    nodes: list[dict[str, str]] = []

    def node(kind: str, name: str) -> str:
        nodes.append({"id": f"{kind}{len(nodes)}", "kind": kind, "name": name})
        return nodes[-1]["id"]

    sources = {tensor.name: [node("input", tensor.name)] for tensor in config.input}
    readers = []
    for step in config.ensemble_scheduling.step:
        step_id = node("step", step.model_name)
        readers += [(tensor, step_id) for tensor in sorted(set(step.input_map.values()))]
        for tensor in step.output_map.values():
            sources.setdefault(tensor, []).append(step_id)
    readers += [(tensor.name, node("output", tensor.name)) for tensor in config.output]
    edges = [
        {"from": source, "to": reader, "tensor": tensor}
        for tensor, reader in readers
        for source in sources.get(tensor) or [node("missing", "no source")]
    ]
    return {"nodes": nodes, "edges": edges}


def _mermaid(drawing: dict[str, Any]) -> str:
    lines = [n["id"] + _SHAPES[n["kind"]].format(_quoted(n["name"])) for n in drawing["nodes"]]
    for edge in drawing["edges"]:
        is_named = edge["from"].startswith("input") or edge["to"].startswith("output")
        label = "" if is_named else f"|{_quoted(edge['tensor'])}|"
        lines.append(f"{edge['from']} -->{label} {edge['to']}")
    return "\n  ".join(["flowchart LR", *lines])


def _quoted(text: str) -> str:
    return '"' + (re.sub(r"[^\w .-]", lambda found: f"#{ord(found[0])};", text) or " ") + '"'
