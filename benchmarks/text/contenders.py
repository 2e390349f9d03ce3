"""Starts each server on a task's model, in float32 and with a thread for each core."""

import contextlib
import functools
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.servers import INFINITY, LLAMA_CPP, OURS, PEERS, TRITON, Server, running, v2_command
from benchmarks.text import clients
from benchmarks.text.tasks import Task

_PROGRAMS = {
    OURS: [],
    TRITON: ["tritonserver"],
    INFINITY: ["infinity_emb"],
    LLAMA_CPP: ["llama-server", "gguf-python"],
}
NAMES = list(_PROGRAMS)
_UNBATCHED = "embed_unbatched"


class Contender(NamedTuple):
    name: str
    server: Server
    port: int
    model: str
    client: clients.Client


def installed() -> list[str]:
    return [name for name, programs in _PROGRAMS.items() if all(map(shutil.which, programs))]


@contextlib.contextmanager
def serving(task: Task, names: list[str]) -> Iterator[list[Contender]]:
    with contextlib.ExitStack() as stack:
        found = []
        for name in names:
            if name == INFINITY and task.name != "embed":
                continue
            server = stack.enter_context(running(name, functools.partial(_COMMANDS[name], task)))
            is_v2 = name in (OURS, TRITON)
            port, ways = (server.grpc, clients.V2) if is_v2 else (server.http, clients.OPENAI)
            found.append(Contender(name, server, port, task.name, ways[task.name]))
            # Padding can cost Triton more than batching saves, so it is measured both ways.
            if name == TRITON and task.name == "embed":
                found.append(found[-1]._replace(name="Triton, unbatched", model=_UNBATCHED))
        yield found


def _ours(task: Task, ports: list[int], scratch: Path) -> list[str]:
    return [*v2_command(OURS, ports), f"hf://{task.model}", f"--model-name={task.name}"]


def _triton(task: Task, ports: list[int], scratch: Path) -> list[str]:
    repository, source = scratch / "models", PEERS / "triton" / task.name
    config = (source / "config.pbtxt").read_text()
    config += f'parameters {{ key: "model" value {{ string_value: "{task.model}" }} }}\n'
    configs = {task.name: config}
    if task.name == "embed":
        configs[_UNBATCHED] = config.replace("dynamic_batching {}\n", "")
    for name, text in configs.items():
        shutil.copytree(source, repository / name)
        (repository / name / "config.pbtxt").write_text(text)
    return [*v2_command(TRITON, ports), f"--model-repository={repository}"]


def _infinity(task: Task, ports: list[int], scratch: Path) -> list[str]:
    return [
        *("env", "DO_NOT_TRACK=1", "infinity_emb", "v2"),  # or it reports its use to its makers
        *("--host=127.0.0.1", f"--port={ports[1]}", "--url-prefix=/v1", "--log-level=warning"),
        *(f"--model-id={task.model}", f"--served-model-name={task.name}"),
        *("--engine=torch", "--device=cpu", "--dtype=float32", "--no-bettertransformer"),
    ]


def _llama_cpp(task: Task, ports: list[int], scratch: Path) -> list[str]:
    file = scratch / "model.gguf"
    subprocess.run(["gguf-python", PEERS / "to_gguf.py", task.model, file], check=True)
    options = {
        "model": file,
        "host": "127.0.0.1",
        "port": ports[1],
        "threads": len(os.sched_getaffinity(0)),
        "parallel": task.callers,
        "ctx-size": task.callers * 256,
        "cache-type-k": "f32",
        "cache-type-v": "f32",
        "cache-ram": 0,
    }
    command = ["llama-server", "--no-cache-prompt"]  # no other server keeps a prompt's work
    for name, value in options.items():
        command += [f"--{name}", str(value)]
    return [*command, "--embeddings"] if task.name == "embed" else command


_COMMANDS = {OURS: _ours, TRITON: _triton, INFINITY: _infinity, LLAMA_CPP: _llama_cpp}
