"""Works out, once for each set of requested outputs, what an ensemble runs and where."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from inferlane.core.datatypes import BF16, BYTES, STORAGE
from inferlane.core.request import Servable, Tensor, common_gpu
from inferlane.core.spec import ModelSpec, Shape, TensorSpec, fits
from inferlane.core.tensor_parameters import LIST
from inferlane.server.scheduling.ensemble.graph import Graph, can_match


@dataclass(frozen=True, slots=True)
class Edge:
    """One reading of an ensemble tensor."""

    tensor: str
    name: str  # the reader's name for it
    readers: int  # of the tensor, in all
    dims: Shape
    batch_change: int  # 1 if only the reader batches, -1 if only the writer does
    cast_to: str  # the reader's datatype, if the writer has JSON's numbers and declares none
    is_list: bool  # by the writer's dims, even when it has one element

    def carry(self, tensor: Tensor) -> Tensor:
        parameters = (*tensor.parameters, (LIST, True)) if self.is_list else tensor.parameters
        if self.cast_to and self.cast_to != tensor.datatype:
            tensor = _cast(tensor, self.cast_to)
        shape = tensor.shape
        # Between a model that batches and one that does not, a batch of one comes and goes.
        if self.batch_change > 0 and fits(shape, self.dims):
            shape = (1, *shape)
        elif self.batch_change < 0 and shape[:1] == (1,) and not fits(shape, self.dims):
            shape = shape[1:]
        shared = self.readers > 1 or tensor.shared
        return Tensor(self.name, tensor.datatype, shape, tensor.data, shared, parameters)


def _cast(tensor: Tensor, datatype: str) -> Tensor:
    """Unless an integer would be lost, in which case the reader refuses what it is given."""
    if 0 in tensor.shape:  # an empty list has no type
        return Tensor(tensor.name, datatype, tensor.shape, b"")
    if {tensor.datatype, datatype} & {BYTES, BF16}:
        return tensor
    values = np.frombuffer(tensor.content(), STORAGE[tensor.datatype])
    with np.errstate(all="ignore"):
        cast = values.astype(STORAGE[datatype])
    if cast.dtype.kind != "f" and not np.array_equal(cast, values):
        return tensor
    return Tensor(tensor.name, datatype, tensor.shape, cast.tobytes())


@dataclass(eq=False, slots=True)
class Step:
    model: Servable
    inputs: list[Edge]
    outputs: dict[str, str]  # the member's name -> the ensemble's, for those that are needed
    followers: list["Step"] = field(default_factory=list)  # in the same stage
    leaders: int = 0
    workers: tuple[Hashable, ...] = ()  # the workers among which its cluster picks one
    keep: tuple[str, ...] = ()
    # For each output that is not kept, the models that read it. None is the ensemble's caller.
    readers: dict[str, list[Servable | None]] = field(default_factory=dict)
    feeds_a_gpu: bool = False

    def export(self, wanted: tuple[tuple[str, int], ...]) -> tuple[tuple[str, int], ...]:
        """The outputs whose readers are all on one GPU. `wanted` is the caller's own `export`."""
        callers, export = dict(wanted), []
        for key, readers in self.readers.items():
            gpus = (r.input_gpu() if r else callers.get(self.outputs[key]) for r in readers)
            if (gpu := common_gpu(gpus)) is not None:
                export.append((key, gpu))
        return tuple(export)


@dataclass(slots=True)
class Stage:
    """Steps that run once, and then either feed a decoupled step or give the outputs."""

    steps: list[Step] = field(default_factory=list)
    stream: Step | None = None
    stream_recurs: bool = False  # a later stage needs a model that the stream occupies


@dataclass(frozen=True, slots=True)
class Route:
    inputs: Collection[str]
    stages: list[Stage]
    outputs: list[Edge]


def plan_route(
    ensemble: ModelSpec, members: Sequence[Servable], graph: Graph, outputs: Sequence[str]
) -> Route:
    readers = Counter(outputs)
    needed = []
    for index in reversed(graph.order):
        if any(name in readers for name in ensemble.steps[index].outputs.values()):
            needed.append(index)
            readers.update(ensemble.steps[index].inputs.values())

    def written(tensor: str, writer: ModelSpec) -> TensorSpec:
        if tensor not in graph.producers:
            return ensemble.inputs[tensor]
        wiring = ensemble.steps[graph.producers[tensor]].outputs
        return writer.output(next(key for key, name in wiring.items() if name == tensor))

    def edge(tensor: str, reader: ModelSpec, wanted: TensorSpec) -> Edge:
        writer = members[graph.producers[tensor]].spec if tensor in graph.producers else ensemble
        change = bool(reader.max_batch_size) - bool(writer.max_batch_size)
        change = change if wanted.datatype else 0
        cast_to = wanted.datatype if writer.signature.gives_any_output else ""
        given, dims = written(tensor, writer), wanted.dims
        is_list = reader.signature.takes_any_input and given.dims == (-1,)
        if reader is ensemble and wanted.reshape is not None and given.datatype:
            # An output gets its batch of one before its `reshape` is undone.
            dims = wanted.reshape if change > 0 and can_match(given.dims, wanted.reshape) else dims
        return Edge(tensor, wanted.name, readers[tensor], dims, change, cast_to, is_list)

    steps: dict[int, Step] = {}
    stages = [Stage()]
    for index in reversed(needed):
        wiring, member = ensemble.steps[index], members[index].spec
        step = steps[index] = Step(
            members[index],
            [edge(t, member, member.input(key)) for key, t in wiring.inputs.items()],
            {key: tensor for key, tensor in wiring.outputs.items() if tensor in readers},
        )
        stage = stages[graph.depth[index]]
        if member.decoupled:
            stage.stream = step
            later = (other for other in needed if graph.depth[other] > graph.depth[index])
            stage.stream_recurs = any(step.model.models & members[other].models for other in later)
            stages.append(Stage())
            continue
        stage.steps.append(step)
        for leader in {graph.producers.get(tensor) for tensor in wiring.inputs.values()}:
            if leader is not None and steps[leader] in stage.steps:
                steps[leader].followers.append(step)
                step.leaders += 1
    _keep_tensors_in_workers(list(steps.values()), outputs)
    _find_readers(list(steps.values()), outputs)
    return Route(ensemble.inputs, stages, [edge(n, ensemble, ensemble.outputs[n]) for n in outputs])


def _find_readers(steps: list[Step], outputs: Sequence[str]) -> None:
    for step in steps:
        if step.model.spec.signature.gives_any_output:  # the front end may have to cast these
            continue
        for key, tensor in step.outputs.items():
            if key not in step.keep:
                models = [s.model for s in steps if any(e.tensor == tensor for e in s.inputs)]
                step.readers[key] = [*models, None] if tensor in outputs else [*models]
                step.feeds_a_gpu |= any(model.input_gpu() is not None for model in models)


def _keep_tensors_in_workers(steps: list[Step], outputs: Sequence[str]) -> None:
    """Leave a tensor where it is made if one worker can run its writer and all of its readers.

    Steps tied together that way form a cluster, and each request runs a cluster in one worker.
    """
    clusters = {step: {step} for step in steps}
    for step in steps:
        for key, tensor in step.outputs.items():
            if tensor in outputs:
                continue
            readers = [other for other in steps if any(e.tensor == tensor for e in other.inputs)]
            cluster = set().union(*(clusters[member] for member in (step, *readers)))
            if workers := tuple(frozenset.intersection(*(s.model.workers for s in cluster))):
                step.keep += (key,)
                for member in cluster:
                    clusters[member], member.workers = cluster, workers
