"""Checks an ensemble's wiring at load, and orders its steps."""

import graphlib
from collections.abc import Sequence
from typing import NamedTuple

from inferlane.core.errors import ConfigError, suggestion
from inferlane.core.spec import ModelSpec, Shape, StepSpec, TensorSpec, show

_STEPS = ("ensemble_scheduling", "step")


class _End(NamedTuple):
    """One end of a tensor's way from its producer to a consumer."""

    model: ModelSpec
    tensor: TensorSpec
    is_own: bool = False  # an input or output of the ensemble itself

    @property
    def dims(self) -> Shape:
        """Between the steps. A member's `reshape` is inside it, and so does not count."""
        reshape = self.tensor.reshape
        return reshape if self.is_own and reshape is not None else self.tensor.dims

    @property
    def shape(self) -> Shape:
        return (-1, *self.dims) if self.model.max_batch_size else self.dims


class Graph(NamedTuple):
    order: list[int]  # of the steps, producers first
    depth: list[int]  # for each step, how many decoupled steps come before it
    producers: dict[str, int]  # ensemble inputs are absent
    decoupled: bool


def check_graph(ensemble: ModelSpec, members: Sequence[ModelSpec]) -> Graph:
    """Raises ConfigError. `members` has the model of each step."""
    steps = ensemble.steps
    for index, (step, member) in enumerate(zip(steps, members, strict=True)):
        check_member(ensemble, index, step, member)
    sources = {name: _End(ensemble, tensor, True) for name, tensor in ensemble.inputs.items()}
    producers: dict[str, int] = {}
    for index, step in enumerate(steps):
        for output, name in step.outputs.items():
            if name in sources:
                raise ConfigError(
                    f"ensemble tensor '{name}' has two sources, '{sources[name].model.name}' and "
                    f"'{step.model}'; give one of them another name",
                    *(*_STEPS, index, "output_map"),
                )
            sources[name] = _End(members[index], members[index].output(output))
            producers[name] = index
    _check_consumers(ensemble, members, sources, producers)
    order = _order(steps, producers)
    depth, decoupled = _stages(ensemble, members, order)
    return Graph(order, depth, producers, decoupled)


def check_member(ensemble: ModelSpec, index: int, step: StepSpec, member: ModelSpec) -> None:
    where = (*_STEPS, index)
    if 0 < member.max_batch_size < ensemble.max_batch_size:
        raise ConfigError(
            f"ensemble '{ensemble.name}' allows maximum batch size {ensemble.max_batch_size}, but "
            f"it contains model '{member.name}' which only allows {member.max_batch_size}",
            "max_batch_size",
        )
    for kind, mapped, declared in (
        ("input", () if member.signature.takes_any_input else step.inputs, member.inputs),
        ("output", () if member.signature.gives_any_output else step.outputs, member.outputs),
    ):
        for name in mapped:
            if name not in declared:
                raise ConfigError(
                    f"model '{member.name}' has no {kind} '{name}', only {list(declared)}. In "
                    f"{kind}_map, the key is the model's name for a tensor and the value is the "
                    f"ensemble's{suggestion(name, declared)}",
                    *(*where, f"{kind}_map"),
                )
    for name, tensor in member.inputs.items():
        if name not in step.inputs and not (tensor.optional or member.signature.takes_any_input):
            raise ConfigError(
                f"input '{name}' of model '{member.name}' is not mapped to any ensemble tensor; "
                "add it to input_map",
                *where,
            )
    if not step.outputs:
        raise ConfigError(
            f"the step of '{member.name}' has no output_map and can never run", *where
        )


def _check_consumers(
    ensemble: ModelSpec,
    members: Sequence[ModelSpec],
    sources: dict[str, _End],
    producers: dict[str, int],
) -> None:
    unused = dict.fromkeys(sources)
    for index, step in enumerate(ensemble.steps):
        for key, name in step.inputs.items():
            where = (*_STEPS, index, "input_map")
            if name not in sources:
                raise ConfigError(
                    f"'{step.model}' reads ensemble tensor '{name}', which is neither an input of "
                    f"the ensemble nor the output of a step{suggestion(name, sources)}",
                    *where,
                )
            _check_edge(name, sources[name], _End(members[index], members[index].input(key)), where)
            unused.pop(name, None)
    for position, (name, tensor) in enumerate(ensemble.outputs.items()):
        if name not in sources:
            raise ConfigError(
                f"ensemble output '{name}' is not written by any step{suggestion(name, producers)}",
                *("output", position),
            )
        _check_edge(name, sources[name], _End(ensemble, tensor, True), ("output", position))
        if name in producers:  # an input may be an output too, but a step must still read it
            unused.pop(name, None)
    for name in unused:
        if name in producers:
            raise ConfigError(
                f"ensemble tensor '{name}' is unused in ensemble '{ensemble.name}'; take it out "
                f"of the output_map of '{sources[name].model.name}'",
                *(*_STEPS, producers[name], "output_map"),
            )
        position = list(ensemble.inputs).index(name)
        raise ConfigError(f"ensemble input '{name}' is not used by any step", "input", position)


def _check_edge(name: str, source: _End, target: _End, where: tuple[str | int, ...]) -> None:
    if not (source.tensor.datatype and target.tensor.datatype):
        return
    if source.tensor.datatype != target.tensor.datatype:
        raise ConfigError(
            f"ensemble tensor '{name}' has inconsistent data type: {source.tensor.datatype} in "
            f"'{source.model.name}', but {target.tensor.datatype} in '{target.model.name}'",
            *where,
        )
    if (_can_return if target.is_own else _can_feed)(source, target):
        return
    raise ConfigError(
        f"ensemble tensor '{name}' has inconsistent shape: {_described(source)}, but "
        f"{_described(target)}",
        *where,
    )


def _can_feed(source: _End, target: _End) -> bool:
    """Whether a step would accept any shape that the source may have."""
    if can_match(source.dims, target.dims):  # a batch of one comes and goes as it is needed
        return True
    if not can_match(source.shape, target.shape):
        return False
    # Only one of them batches, and the other has the batch among its dims.
    if most := target.model.max_batch_size:
        return source.shape[0] <= most
    return not source.is_own or target.shape[0] <= source.model.max_batch_size


def _can_return(source: _End, target: _End) -> bool:
    """An output is sent as it is, so this is more lenient, unless it has to be reshaped."""
    declared = target.tensor
    pairs = [(source.dims, target.dims), (source.shape, target.shape), (source.dims, declared.dims)]
    pairs.append((source.shape, target.model.full_shape(declared)))
    lacks_batch = target.model.max_batch_size and not source.model.max_batch_size
    if declared.reshape is None or not (-1 in declared.dims or lacks_batch):
        pairs.append((source.tensor.dims, declared.dims))
        pairs.append((source.model.full_shape(source.tensor), target.model.full_shape(declared)))
        if source.tensor.reshape is not None:
            pairs.append((source.tensor.reshape, declared.dims))
    return any(can_match(*pair) for pair in pairs)


def can_match(left: Shape, right: Shape) -> bool:
    pairs = zip(left, right, strict=False)
    return len(left) == len(right) and all(a == b or -1 in (a, b) for a, b in pairs)


def _described(end: _End) -> str:
    notes = ["by its reshape"] * (end.dims != end.tensor.dims)
    if most := end.model.max_batch_size:
        notes.append(f"in batches of up to {most}")
    return f"{show(end.shape)} in '{end.model.name}'" + (f" ({', '.join(notes)})" if notes else "")


def _order(steps: Sequence[StepSpec], producers: dict[str, int]) -> list[int]:
    needs = {
        index: [producers[name] for name in step.inputs.values() if name in producers]
        for index, step in enumerate(steps)
    }
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1]
        names = " -> ".join(f"'{steps[index].model}'" for index in cycle)
        raise ConfigError(f"the steps form a cycle: {names}", *_STEPS, cycle[0]) from None


def _stages(
    ensemble: ModelSpec, members: Sequence[ModelSpec], order: list[int]
) -> tuple[list[int], bool]:
    """A tensor exists once per response of the last decoupled step before it.

    Tensors that are read together must agree on that step, so decoupled steps form one chain.
    """
    streams: dict[str, tuple[int, ...]] = dict.fromkeys(ensemble.inputs, ())
    depth = [0] * len(members)

    def common_stream(names: list[str], reader: str, *where: str | int) -> tuple[int, ...]:
        for name in names[1:]:
            if streams[name] != streams[names[0]]:
                raise ConfigError(
                    f"{reader} '{names[0]}' and '{name}' originated from different decoupled "
                    "models, so they do not come in pairs; pass both through the decoupled step",
                    *where,
                )
        return streams[names[0]] if names else ()

    for index in order:
        step = ensemble.steps[index]
        inputs = list(step.inputs.values())
        stream = common_stream(inputs, f"the inputs of '{step.model}',", *_STEPS, index)
        depth[index] = len(stream)
        for name in step.outputs.values():
            streams[name] = (*stream, index) if members[index].decoupled else stream
    return depth, bool(common_stream(list(ensemble.outputs), "the outputs", "output"))
