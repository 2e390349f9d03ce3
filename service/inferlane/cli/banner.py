"""What the operator sees once the models have loaded."""

import json
import logging
import shlex
from collections import Counter

from rich import box
from rich.console import Console
from rich.table import Column, Table

from inferlane.api.address import Address
from inferlane.api.log_settings import plain
from inferlane.app import Server
from inferlane.core.errors import InferenceError
from inferlane.core.spec import ModelSpec
from inferlane.grpc_api.server import SERVICE_NAME
from inferlane.repository.entry import State


async def show(server: Server) -> None:
    if server.settings.logs.is_json:
        logging.getLogger("inferlane").info("started")
        return
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    statuses = await server.repository.index()
    headings = ("Model", "Version", "State", "Runs as")
    # Folded, since a path that is cut short hides the line of a mistake.
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD)
    for name, version, state, reason in statuses:
        try:
            details = _summary(server.repository.find(name, version).spec)
        except InferenceError:
            details = reason.partition("\n")[0]
        style = "red" if state is State.UNAVAILABLE else None
        table.add_row(plain(name), version, state or "not loaded", plain(details), style=style)
    console.print(table if statuses else "\nThe repository has no models.\n")

    settings, lines = server.settings, []
    scheme = "https" if settings.http_tls else "http"
    if server.grpc:
        lines.append(f"gRPC  {server.grpc}{' (TLS)' if settings.grpc_tls else ''}")
    if server.http:
        lines.append(f"HTTP  {_url(scheme, server.http, '/v2/health/ready')}")
    if server.metrics:
        lines.append(f"Stats {_url(scheme, server.metrics, '/metrics')}")
    ready = next((status.name for status in statuses if status.state is State.READY), None)
    if server.grpc and ready and not (settings.grpc_tls or settings.access):
        if not server.grpc.path:
            lines.append(f"See   inferlane models --url {server.grpc}")
        body = shlex.quote(json.dumps({"name": ready}))
        lines.append(
            f"Try   grpcurl -plaintext -d {body} {server.grpc} {SERVICE_NAME}/ModelMetadata"
        )
    console.print("".join(f"  {line}\n" for line in lines), soft_wrap=True)


def _url(scheme: str, address: Address, path: str) -> str:
    return str(address) if address.path else f"{scheme}://{address}{path}"


def _summary(spec: ModelSpec) -> str:
    parts = [spec.platform]
    if spec.steps:
        parts.append(f"{len(spec.steps)} step{'s' if len(spec.steps) > 1 else ''}")
    places = Counter(f"GPU {i.device_id}" if i.kind == "GPU" else i.kind for i in spec.instances)
    parts += [f"{count} on {place}" for place, count in places.items()]
    if spec.batching and spec.max_batch_size > 1:
        parts.append(f"batches of up to {spec.max_batch_size}")
    if spec.plan and spec.plan.max_batch > 1:
        parts.append(f"batches of up to {spec.plan.max_batch}")
    if spec.plan and spec.plan.routes:
        parts.append(" ".join(spec.plan.routes[0]))
    if spec.sequences:
        parts.append("sequences")
    if spec.decoupled:
        parts.append("streams")
    return ", ".join(parts)
