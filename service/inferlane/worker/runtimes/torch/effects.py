"""Finds what a program does on the host on each run, which the replay of a CUDA graph would skip.

Reading a tensor's value is not looked for, since that makes the capture itself fail.
"""

from collections.abc import Iterable
from typing import Any

import torch

from inferlane.worker.runtimes.torch.storages import nodes

_HOST_EFFECTS = {
    "aten::_print",
    "aten::manual_seed",
    "aten::save",
    "prim::Print",
    "prim::fork",
}
_KNOWN_NAMESPACES = ("aten", "prim", "prims")
# Dropout, attention and recurrent layers count as random, but are not so in a served model.
_DROPOUT_SWITCHES = {"train", "training", "dropout_p"}


# Such a copy from the host is captured with its source's address, which is freed after the run.
_UNWAITED_COPY = "it copies a tensor with non_blocking=True"


def of_script(module: torch.jit.ScriptModule) -> str | None:
    graph: Any = module.inlined_graph
    for node in nodes(graph):
        if "non_blocking" in node.schema() and node.namedInput("non_blocking").toIValue() != 0:
            return _UNWAITED_COPY
    return _first_effect(node.kind() for node in nodes(graph))


def of_export(program: torch.export.ExportedProgram) -> str | None:
    parts = [m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)]
    calls: list[Any] = [n for m in parts for n in m.graph.nodes if hasattr(n.target, "_schema")]
    for call in calls:
        names = [argument.name for argument in call.target._schema.arguments]
        if dict(zip(names, call.args, strict=False), **call.kwargs).get("non_blocking"):
            return _UNWAITED_COPY
    return _first_effect(call.target._schema.name for call in calls)


def _first_effect(operators: Iterable[str]) -> str | None:
    for operator in dict.fromkeys(operators):
        namespace, _, name = operator.partition("::")
        if operator in _HOST_EFFECTS or namespace not in _KNOWN_NAMESPACES:
            return f"it calls {operator}, which a replay may skip"
        if namespace == "aten" and _is_random(name):
            return f"it draws random numbers with {operator}"
    return None


def _is_random(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None)
    if not hasattr(packet, "overloads"):
        return False
    overloads = [getattr(packet, overload) for overload in packet.overloads()]
    return any(
        torch.Tag.nondeterministic_seeded in overload.tags
        and _DROPOUT_SWITCHES.isdisjoint(argument.name for argument in overload._schema.arguments)
        for overload in overloads
    )
