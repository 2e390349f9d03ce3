"""Opens a SavedModel or a GraphDef in a session, under Triton's parameter names.

A session runs the files of both TensorFlow 1 and 2, and costs less for each batch than a function.
"""

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from inferlane.core.errors import LoadError, describe, suggestion
from inferlane.worker.runtimes.base import Config, Instance, Services, count_parameter, parameter
from inferlane.worker.runtimes.tensors.files import refuse_placeholder

USED_PARAMETERS = (
    *("TF_GRAPH_TAG", "TF_SIGNATURE_DEF", "TF_INIT_OPS_FILE"),
    *("TF_NUM_INTRA_THREADS", "TF_NUM_INTER_THREADS", "TF_USE_PER_SESSION_THREADS"),
)
_NOT_FOR_SERVING = ("__saved_model_init_op", "__saved_model_train_op")


class Endpoint(NamedTuple):
    """An input or output."""

    tensor: Any
    shape: Any  # a signature may know more of it than the graph
    max_rows: int | None = None


class Graph(NamedTuple):
    session: Any
    inputs: dict[str, Endpoint]
    outputs: dict[str, Endpoint]


def open_graph(instance: Instance, config: Config, services: Services) -> Graph:
    """Raises LoadError."""
    file = Path(instance.file)
    session = tf.compat.v1.Session(graph=tf.Graph(), config=_options(instance, config))
    try:
        with session.graph.as_default():
            if file.is_dir():
                graph = _saved_model(session, instance, config, services)
            else:
                graph = _graph_def(session, file, config)
        if name := parameter(config, "TF_INIT_OPS_FILE"):
            session.run(_init_ops(instance, name))
    except LoadError:
        raise
    except Exception as error:
        cause = getattr(error, "message", None) or describe(error)
        raise LoadError(f"TensorFlow cannot load {file}: {cause}") from None
    return graph


def _options(instance: Instance, config: Config) -> Any:
    options = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    intra, inter = (count_parameter(config, f"TF_NUM_{n}_THREADS") for n in ("INTRA", "INTER"))
    options.intra_op_parallelism_threads = intra or instance.threads
    options.inter_op_parallelism_threads = inter or instance.threads
    own_threads = parameter(config, "TF_USE_PER_SESSION_THREADS") or ""
    options.use_per_session_threads = own_threads.lower() in ("true", "1", "on")
    options.gpu_options.allow_growth = True  # or else it takes the whole GPU from other models
    if instance.kind == "CPU":
        options.device_count["GPU"] = 0
    elif instance.kind == "GPU":
        if not tf.config.list_physical_devices("GPU"):
            raise LoadError(
                "this build of TensorFlow cannot use a GPU; install 'tensorflow[and-cuda]', or "
                "give the instance_group kind KIND_CPU"
            )
        options.gpu_options.visible_device_list = str(instance.device_id)
    return options


def _saved_model(session: Any, instance: Instance, config: Config, services: Services) -> Graph:
    folder = Path(instance.file)
    for file in (*folder.glob("saved_model.pb"), *folder.glob("variables/variables.index")):
        refuse_placeholder(file)
    tags = [tag.strip() for tag in (parameter(config, "TF_GRAPH_TAG") or "serve").split(",")]
    signatures = tf.compat.v1.saved_model.load(session, tags, str(folder)).signature_def
    names = sorted(name for name in signatures if name not in _NOT_FOR_SERVING)
    name = parameter(config, "TF_SIGNATURE_DEF") or "serving_default"
    if not names:
        raise LoadError(f"{folder} has no signature; save it again with one")
    if name not in names:
        if instance.is_first:
            text = f"there is no signature '{name}', so '{names[0]}' is served; it has {names}"
            services.log(logging.WARNING, text)
        name = names[0]

    def endpoints(infos: Any) -> dict[str, Endpoint]:
        for key, info in infos.items():
            if not info.name:
                raise LoadError(f"'{key}' is sparse or ragged, which the protocol cannot carry")
        find = session.graph.get_tensor_by_name
        return {
            key: Endpoint(find(infos[key].name), tf.TensorShape(infos[key].tensor_shape))
            for key in sorted(infos)
        }

    return Graph(session, endpoints(signatures[name].inputs), endpoints(signatures[name].outputs))


def _graph_def(session: Any, file: Path, config: Config) -> Graph:
    """It has no signature, so the config names the tensors."""
    if not (config["input"] and config["output"]):
        raise LoadError(f"{file.name} names no inputs or outputs, so config.pbtxt must list them")
    definition = tf.compat.v1.GraphDef.FromString(file.read_bytes())
    if is_batched := config["max_batch_size"] > 0:
        _free_batch_size(
            definition, {tensor["name"].partition(":")[0] for tensor in config["input"]}
        )
    tf.import_graph_def(definition, name="")

    def endpoints(kind: str) -> dict[str, Endpoint]:
        found = {}
        for name in (tensor["name"] for tensor in config[kind]):
            try:
                tensor = session.graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
            except (KeyError, ValueError):
                near = suggestion(name, (op.name for op in session.graph.get_operations()))
                raise LoadError(
                    f"the config has {kind} '{name}', but the graph has not{near}"
                ) from None
            if is_batched and tensor.shape.rank and tensor.shape[0] == 1:
                found[name] = Endpoint(tensor, tf.TensorShape([None, *tensor.shape[1:]]), 1)
            else:
                found[name] = Endpoint(tensor, tensor.shape)
        return found

    return Graph(session, endpoints("input"), endpoints("output"))


def _free_batch_size(definition: Any, inputs: set[str]) -> None:
    """Graphs are often frozen for one row, and Triton feeds them whole batches all the same."""
    shapes = [
        n.attr["shape"].shape for n in definition.node if n.name in inputs and "shape" in n.attr
    ]
    if fixed := [shape.dim[0] for shape in shapes if shape.dim and shape.dim[0].size == 1]:
        for dimension in fixed:
            dimension.size = -1
        for node in definition.node:
            node.attr.pop("_output_shapes", None)


def _init_ops(instance: Instance, name: str) -> Any:
    places = (Path(instance.folder, instance.version, name), Path(instance.folder, name))
    file = next((place for place in places if place.exists()), places[0])
    try:
        return json.loads(file.read_bytes())["init_ops"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        problem = f"must be JSON with a list init_ops: {describe(error)}"
        raise LoadError(f"{file} (TF_INIT_OPS_FILE) {problem}") from None
