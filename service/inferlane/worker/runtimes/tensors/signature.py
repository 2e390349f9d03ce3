"""Completes a config from what the model's file says, and holds the two against each other."""

from inferlane.core import datatypes
from inferlane.core.errors import LoadError, suggestion
from inferlane.core.spec import Shape, show
from inferlane.worker.runtimes.base import Config
from inferlane.worker.runtimes.tensors.module import Signature, TensorInfo

_ADDED = "added by the server"
_CONTROL_TYPES = {
    "int32_false_true": "TYPE_INT32",
    "fp32_false_true": "TYPE_FP32",
    "bool_false_true": "TYPE_BOOL",
}


def complete(config: Config, signature: Signature) -> Config:
    """Batching stays off unless the config or the format asks for it."""
    if signature.max_batch_size and not config["max_batch_size"]:
        config["max_batch_size"] = signature.max_batch_size
        if "sequence_batching" not in config:
            config.setdefault("dynamic_batching", {})
    batched = config["max_batch_size"] > 0
    for kind, infos in (("input", signature.inputs), ("output", signature.outputs)):
        declared = {tensor["name"]: tensor for tensor in config[kind]}
        # A config may offer only some of the outputs. Names that the file lacks fail in `check`.
        adds = all(_ADDED in tensor for tensor in declared.values()) or (
            kind == "input" and declared.keys() <= {info.name for info in infos}
        )
        for info in infos:
            tensor = declared.get(info.name)
            if tensor is None and adds:
                tensor = {"name": info.name}
                config[kind].append(tensor)
            if tensor is not None:
                _fill(kind, tensor, info, batched)
                if signature.pads_scalars and batched and not tensor["dims"]:
                    tensor.update(dims=[1], reshape={"shape": []})
    return config


def check(config: Config, signature: Signature) -> None:
    batched = config["max_batch_size"] > 0
    for kind, infos in (("input", signature.inputs), ("output", signature.outputs)):
        by_name = {info.name: info for info in infos}
        for tensor in config[kind]:
            name = tensor["name"]
            if name not in by_name:
                raise LoadError(
                    f"the config has {kind} '{name}', but the model's {kind}s are "
                    f"{list(by_name)}{suggestion(name, by_name)}"
                )
            check_tensor(kind, tensor, by_name[name], batched)
            if (limit := by_name[name].max_rows) is not None and limit < config["max_batch_size"]:
                raise LoadError(
                    f"max_batch_size is {config['max_batch_size']}, but the model takes at most "
                    f"{limit} rows of {kind} '{name}'; lower it, or export with a larger maximum"
                )
    declared = {tensor["name"] for tensor in config["input"]}
    if missing := [info.name for info in signature.inputs if info.name not in declared]:
        raise LoadError(f"the model takes the inputs {missing}, which the config lacks")


def with_sequence_tensors(config: Config) -> Config:
    """The config as the model's file sees it, with the controls and state that the server adds."""
    sequences = config.get("sequence_batching", {})
    added: dict[str, list[Config]] = {"input": [], "output": []}
    for entry in sequences.get("control_input", ()):
        for control in entry["control"]:
            kinds = (kind for key, kind in _CONTROL_TYPES.items() if control[key])
            tensor = {"name": entry["name"], "data_type": next(kinds, control["data_type"])}
            added["input"].append({**tensor, "dims": [1]})
    for state in sequences.get("state", ()):
        for kind in added:
            tensor = {"name": state[f"{kind}_name"], "data_type": state["data_type"]}
            added[kind].append({**tensor, "dims": state["dims"]})
    whole = dict(config)
    for kind, tensors in added.items():
        declared = {tensor["name"] for tensor in config[kind]}
        whole[kind] = config[kind] + [
            {**tensor, _ADDED: True} for tensor in tensors if tensor["name"] not in declared
        ]
    return whole


def without_sequence_tensors(config: Config) -> Config:
    sides = {kind: [t for t in config[kind] if _ADDED not in t] for kind in ("input", "output")}
    return config | sides


def sequence_names(config: Config) -> frozenset[str]:
    """The names of the controls and states."""
    sequences = config.get("sequence_batching", {})
    controls = [entry["name"] for entry in sequences.get("control_input", ())]
    states = [s[key] for s in sequences.get("state", ()) for key in ("input_name", "output_name")]
    return frozenset(controls + states)


def model_dims(tensor: Config) -> Shape:
    """The dims that the model sees, which `reshape` may set apart from the client's."""
    return tuple(tensor["reshape"]["shape"] if "reshape" in tensor else tensor["dims"])


def _fill(kind: str, tensor: Config, info: TensorInfo, batched: bool) -> None:
    if tensor.get("data_type", "TYPE_INVALID") == "TYPE_INVALID":
        tensor["data_type"] = datatypes.to_config_name(info.datatype)
    if not tensor.get("dims"):
        if info.shape is None:
            raise LoadError(f"the file gives no shape for {kind} '{info.name}'; give its dims")
        tensor["dims"] = list(info.shape[1:] if batched else info.shape)


def check_tensor(kind: str, tensor: Config, info: TensorInfo, batched: bool) -> None:
    label = f"{kind} '{info.name}'"
    if datatypes.from_config_name(tensor["data_type"]) != info.datatype:
        raise LoadError(
            f"{label} is {tensor['data_type']} in the config, "
            f"but {datatypes.to_config_name(info.datatype)} in the model"
        )
    if info.shape is None:
        return
    if batched and info.shape[:1] != (-1,):
        raise LoadError(
            f"{label} has the shape {show(info.shape)} in the model, so it cannot be batched; "
            "set max_batch_size to 0, or export the model with a dynamic first dimension"
        )
    shape = (-1, *model_dims(tensor)) if batched else model_dims(tensor)
    pairs = zip(shape, info.shape, strict=False)
    if len(shape) != len(info.shape) or any(a != b and -1 not in (a, b) for a, b in pairs):
        note = " (dims, after the batch dimension)" if batched else ""
        raise LoadError(
            f"{label} has the shape {show(shape)} in the config{note}, "
            f"but {show(info.shape)} in the model"
        )
