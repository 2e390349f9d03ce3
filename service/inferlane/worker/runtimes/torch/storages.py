"""The addresses of a module's own tensors, to recognize an output that is one of them.

The graph cannot always say: an operation may return its argument without declaring it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree


def address(tensor: torch.Tensor) -> int:
    """The same for every view of a tensor."""
    return tensor.untyped_storage().data_ptr()


def of_module(module: torch.nn.Module) -> frozenset[int]:
    return _addresses([vars(inner) for inner in module.modules()])


def of_script(module: torch.jit.ScriptModule) -> frozenset[int]:
    graph: Any = module.inlined_graph
    values = {next(graph.inputs()).unique(): module._c}
    for node in nodes(graph):
        with contextlib.suppress(Exception):  # not every value has a form in Python
            if node.kind() == "prim::Constant":
                values[node.output().unique()] = node.output().toIValue()
            elif node.kind() == "prim::GetAttr":
                values[node.output().unique()] = getattr(
                    values[node.input().unique()], node.s("name")
                )
    return _addresses([values, list(module.parameters()), list(module.buffers())])


def nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from nodes(inner)


def _addresses(tree: object) -> frozenset[int]:
    found = set()
    for leaf in pytree.tree_leaves(tree):
        if isinstance(leaf, torch.Tensor):
            with contextlib.suppress(RuntimeError):  # a sparse tensor has no one storage
                found.add(address(leaf))
    return frozenset(found)
