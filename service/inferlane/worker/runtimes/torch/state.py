"""Finds out whether running a graph changes its module, or hands out the module's own memory.

Both formats are reduced to the same list of operations. Wherever an operation's schema does not
say, the answer errs towards yes.
"""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch


class StateUse(NamedTuple):
    writes: bool  # so lanes cannot share the module
    exposes: bool  # so its outputs must be copied


UNKNOWN = StateUse(writes=True, exposes=True)

# Values of these types never share the module's memory, even if they were read from it.
_IMMUTABLE = ("BoolType", "IntType", "FloatType", "NumberType", "StringType", "NoneType")

# These may return their first tensors, or views of them, and their schemas do not say so.
_UNDECLARED_VIEWS = {
    f"aten::{name}"
    for names in (
        ("dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout"),
        ("type_as", "to_dense", "dequantize", "conj_physical", "sum_to_size", "data"),
        ("atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors"),
        ("meshgrid", "cartesian_prod"),
        ("_unsafe_view", "unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"),
    )
    for name in names
}


class _Operation(NamedTuple):
    written: list[Hashable]
    sources: list[Hashable]  # the values whose memory `targets` may share
    targets: list[Hashable]


def of_script(module: torch.jit.ScriptModule) -> StateUse:
    graph: Any = module.inlined_graph
    state: set[Hashable] = {next(graph.inputs()).unique()}
    operations = list(_script_operations(graph, state))
    outputs = [value.unique() for value in graph.outputs()]
    use = _trace(operations, state, outputs)
    folded = set(_folded_tensors(graph, set()))
    _spread(operations, folded)
    return use._replace(exposes=use.exposes or not folded.isdisjoint(outputs))


def of_export(program: torch.export.ExportedProgram) -> StateUse:
    signature = program.graph_signature
    state: set[Hashable] = set()
    operations, outputs = [], []
    for node in program.graph.nodes:
        if node.op == "placeholder" and node.name not in signature.user_inputs:
            state.add(node)
        elif node.op == "output":
            outputs = node.all_input_nodes
        elif node.op == "call_function":
            operations.append(_export_operation(node))
    use = _trace(operations, state, outputs)
    return UNKNOWN if signature.buffers_to_mutate else use


def _spread(operations: list[_Operation], state: set[Hashable]) -> None:
    known = -1
    while known != len(state):  # repeat until nothing changes, since graphs have loops
        known = len(state)
        for operation in operations:
            if not state.isdisjoint(operation.sources):
                state.update(operation.targets)


def _trace(
    operations: list[_Operation], state: set[Hashable], outputs: Iterable[Hashable]
) -> StateUse:
    _spread(operations, state)
    if any(not state.isdisjoint(operation.written) for operation in operations):
        return UNKNOWN
    return StateUse(writes=False, exposes=not state.isdisjoint(outputs))


def _from_schema(
    schema: Any, arguments: list[list[Hashable]], results: list[Hashable], first: object
) -> _Operation:
    """`first` is the first argument's value, for the sake of an einsum's equation."""
    written: list[Hashable] = []
    sources: list[Hashable] = []
    if schema.name in _UNDECLARED_VIEWS:
        sources += arguments[0]
    elif schema.name == "aten::einsum" and not (isinstance(first, str) and "," in first):
        sources += [value for values in arguments for value in values]  # one tensor, rearranged
    for declared, values in zip(schema.arguments, arguments, strict=False):
        if declared.alias_info is not None:
            sources += values
            written += values if declared.alias_info.is_write else []
    # What is put into a list that is written can be reached through that list.
    return _Operation(written, sources, results + written)


def _script_operations(block: Any, state: set[Hashable]) -> Iterator[_Operation]:
    def ids(values: Iterable[Any]) -> list[Hashable]:
        return [value.unique() for value in values]

    def holders(values: Iterable[Any]) -> list[Hashable]:
        return ids(value for value in values if value.type().kind() not in _IMMUTABLE)

    for node in block.nodes():
        kind, inputs, outputs = node.kind(), ids(node.inputs()), holders(node.outputs())
        if kind == "prim::Constant":
            if isinstance(node.output().type(), torch.TensorType):
                state.update(outputs)
        elif kind.startswith("aten::") or (node.schema() != "(no schema)" and "prim::" not in kind):
            if node.schema() == "(no schema)":
                yield _Operation(inputs[:1] if kind.endswith("_") else [], inputs, outputs)
            else:
                schema = torch._C.parse_schema(node.schema())
                first = node.inputsAt(0).toIValue() if kind == "aten::einsum" else None
                yield _from_schema(schema, [[value] for value in inputs], outputs, first)
        elif kind in ("prim::SetAttr", "prim::CallMethod", "prim::CallFunction", "prim::fork"):
            yield _Operation(inputs, inputs, outputs)
        else:  # attributes, containers and control flow
            for inner in _live_blocks(node):
                yield from _script_operations(inner, state)
                inputs, outputs = inputs + ids(inner.outputs()), outputs + holders(inner.inputs())
            yield _Operation([], inputs, outputs)


def _folded_tensors(block: Any, constants: set[int]) -> Iterator[Hashable]:
    """TorchScript computes what depends on no input once, and returns that tensor every time."""
    for node in block.nodes():
        for inner in node.blocks():
            yield from _folded_tensors(inner, constants)
        if any(value.unique() not in constants for value in node.inputs()):
            continue
        branches = [list(inner.outputs()) for inner in node.blocks()]
        for at, value in enumerate(node.outputs()):
            if node.kind() != "prim::If" or any(b[at].unique() in constants for b in branches):
                constants.add(value.unique())
                if "Tensor" in value.type().annotation_str and node.inputsSize():
                    yield value.unique()


def _live_blocks(node: Any) -> list[Any]:
    """A served module never trains, so what batch norm does `if self.training` does not count."""
    blocks = list(node.blocks())
    if node.kind() == "prim::If":
        condition = node.input().node()
        if condition.kind() == "prim::GetAttr" and condition.s("name") == "training":
            return blocks[1:]
    return blocks


def _export_operation(node: torch.fx.Node) -> _Operation:
    inputs: list[Hashable] = list(node.all_input_nodes)
    schema = getattr(node.target, "_schema", None)
    if schema is None:  # an item of a tuple, arithmetic on sizes, or a call of a subgraph
        opaque = isinstance(node.target, torch._ops.HigherOrderOperator)
        return _Operation(inputs if opaque else [], inputs, [node])
    arguments: list[list[Hashable]] = []
    for index, declared in enumerate(schema.arguments):
        value = node.args[index] if index < len(node.args) else node.kwargs.get(declared.name)
        items = value if isinstance(value, list | tuple) else [value]
        arguments.append([item for item in items if isinstance(item, torch.fx.Node)])
    return _from_schema(schema, arguments, [node], next(iter(node.args), None))
