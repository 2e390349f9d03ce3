"""What the operator sees once the models have loaded."""

import contextlib
import json
import logging
import shlex
from collections import Counter

from rich import box
from rich.console import Console
from rich.table import Column, Table

from inferlane.core import text_models
from inferlane.core.errors import InferenceError
from inferlane.core.spec import ModelSpec
from inferlane.server.app import Server
from inferlane.server.observability.log_settings import plain
from inferlane.server.repository.lifecycle.entry import State
from inferlane.server.transports.address import Address
from inferlane.server.transports.grpc.server import SERVICE_NAME

_SAMPLE_INPUTS = {
    text_models.EMBED: [f"{text_models.TEXT}=hello"],
    text_models.CLASSIFY: [f"{text_models.TEXT}=hello"],
    text_models.RERANK: [f"{text_models.QUERY}=hello", f"{text_models.DOCUMENT}=hi"],
    text_models.GENERATE: [f"{text_models.TEXT_INPUT}=hello"],
}


async def show(server: Server) -> None:
    if server.settings.logs.is_json:
        logging.getLogger("inferlane").info("started")
        return
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    repository = server.repository
    statuses = [] if repository.on_demand else await repository.index()
    headings = ("Model", "Version", "State", "Runs as")
    # Wrap long cells: truncating an error's path would hide its line number.
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD)
    tasks: dict[str, str] = {}
    for name, version, state, reason in statuses:
        details = reason.partition("\n")[0]
        with contextlib.suppress(InferenceError):
            spec = server.repository.find(name, version).spec
            details = _summary(spec)
            if spec.signature.task:
                tasks[name] = spec.signature.task
        style = "red" if state is State.UNAVAILABLE else None
        table.add_row(plain(name), version, state or "not loaded", plain(details), style=style)
    note = "The repository has no models."
    if repository.on_demand:
        note = f"Models in the repository: {len(repository.on_disk)}. Each loads when it is called."
    console.print(table if statuses else f"\n{note}\n")

    ports, lines = server.settings.ports, []
    grpc_tls = ports.grpc and ports.grpc.tls
    scheme = "https" if ports.http and ports.http.tls else "http"
    if server.grpc:
        lines.append(f"gRPC  {server.grpc}{' (TLS)' if grpc_tls else ''}")
    if server.http:
        lines.append(f"HTTP  {_url(scheme, server.http, '/v2/health/ready')}")
    if server.http and set(tasks.values()) - {text_models.CLASSIFY}:
        lines.append(f"API   {_url(scheme, server.http, '/v1')} (the base URL for OpenAI clients)")
    if server.metrics:
        lines.append(f"Stats {_url(scheme, server.metrics, '/metrics')}")
    ready = next((status.name for status in statuses if status.state is State.READY), None)
    if server.grpc and ready and not (grpc_tls or server.settings.access):
        if not server.grpc.path:
            lines.append(f"See   inferlane models --url {server.grpc}")
        lines.append(f"Try   {plain(_sample_call(server.grpc, ready, tasks))}")
    console.print("".join(f"  {line}\n" for line in lines), soft_wrap=True)


def _sample_call(grpc: Address, ready: str, tasks: dict[str, str]) -> str:
    """Only a text model's inputs are known well enough to ask it for an answer."""
    if tasks and not grpc.path:
        name, task = next(iter(tasks.items()))
        return f"inferlane infer {shlex.join([name, *_SAMPLE_INPUTS[task]])} --url {grpc}"
    body = shlex.quote(json.dumps({"name": ready}))
    return f"grpcurl -plaintext -d {body} {grpc} {SERVICE_NAME}/ModelMetadata"


def _url(scheme: str, address: Address, path: str) -> str:
    return str(address) if address.path else f"{scheme}://{address}{path}"


def _summary(spec: ModelSpec) -> str:
    parts = [spec.platform]
    if spec.signature.task:
        parts.append(spec.signature.task)
    if spec.steps:
        parts.append(f"{len(spec.steps)} step{'s' if len(spec.steps) > 1 else ''}")
    places = Counter(f"GPU {i.device_id}" if i.kind == "GPU" else i.kind for i in spec.instances)
    parts += [f"{count} on {place}" for place, count in places.items()]
    if spec.batching and spec.max_batch_size > 1:
        parts.append(f"batches of up to {spec.max_batch_size}")
    if spec.signature.max_batch > 1:
        parts.append(f"batches of up to {spec.signature.max_batch}")
    if spec.signature.routes:
        parts.append(" ".join(spec.signature.routes[0]))
    if spec.sequences:
        parts.append("sequences")
    if spec.decoupled:
        parts.append("streams")
    return ", ".join(parts)
