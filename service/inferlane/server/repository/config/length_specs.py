"""Checks the settings of batching by length, and freezes them as a policy."""

from collections.abc import Mapping

from inferlane.core import elements
from inferlane.core.datatypes import BYTES
from inferlane.core.documents import CONSTANTS
from inferlane.core.errors import ConfigError, suggestion
from inferlane.core.padding import LENGTH_AXIS, OUTPUT_LENGTH_AXIS, PAD_VALUE, Axes, Padding
from inferlane.core.spec import PADDING_BACKENDS, LengthPolicy, ModelSpec, TensorSpec, show
from inferlane.core.text_models import GENERATE
from inferlane.server.repository.config import settings
from inferlane_protocol.model_config_pb2 import ModelConfig

_UNNAMED = ""  # the name of an entry that has only a value
_BOOLEANS = {"0": False, "false": False, "1": True, "true": True}
# `pack` takes any other infinity for a number that has overflowed.
_INFINITIES = {"inf": CONSTANTS["Infinity"], "-inf": CONSTANTS["-Infinity"]}


def length_policy(config: ModelConfig, spec: ModelSpec) -> LengthPolicy | None:
    max_tokens = settings.positive_integer(config, settings.MAX_BATCH_TOKENS, 0)
    if spec.signature.task not in ("", GENERATE) and not spec.sequences:
        return LengthPolicy(max_tokens)
    if LENGTH_AXIS not in config.parameters or config.backend not in PADDING_BACKENDS:
        return None
    if reason := _obstacle(config, spec):
        raise _error(LENGTH_AXIS, f"cannot be used: {reason}")
    inputs = _input_axes(_axes(config, LENGTH_AXIS), spec.inputs)
    padded = {name: tensor for name, tensor in spec.inputs.items() if name in inputs}
    values = _pad_values(_entries(config, PAD_VALUE), padded)
    outputs = _output_axes(_axes(config, OUTPUT_LENGTH_AXIS), spec.outputs)
    return LengthPolicy(max_tokens, Padding(inputs, values, outputs))


def _obstacle(config: ModelConfig, spec: ModelSpec) -> str | None:
    if spec.sequences:
        return "each request of a sequence model has its own state"
    if spec.decoupled:
        return "the responses of a decoupled model cannot be split by rows"
    if not spec.max_batch_size:
        return "requests have no rows to be joined by unless max_batch_size is above 0"
    merge = settings.MERGE_REQUESTS
    if merge in config.parameters and not settings.flag(config, merge):
        return f"it merges requests, and {merge} is false"
    return None


def _entries(config: ModelConfig, key: str) -> dict[str, str]:
    """Reads "a=1, b=2". One entry may be a value alone."""
    entries: dict[str, str] = {}
    for entry in filter(str.strip, settings.text(config, key).split(",")):
        name, value = map(str.strip, entry.split("=", 1) if "=" in entry else (_UNNAMED, entry))
        if name in entries:
            twice = f"names '{name}' twice" if name else "has two values without a name"
            raise _error(key, f'{twice}; write it as "name=value, name=value"')
        entries[name] = value
    return entries


def _axes(config: ModelConfig, key: str) -> dict[str, Axes]:
    axes: dict[str, Axes] = {}
    for name, value in _entries(config, key).items():
        words = value.split()
        if value.lower() == "none":
            axes[name] = ()
        elif words and all(w.isascii() and w.isdigit() and len(w) < 3 and int(w) for w in words):
            axes[name] = tuple(sorted(set(map(int, words))))
        else:
            problem = f"has the axis '{value}'; give a number from 1, since 0 is the batch, or none"
            raise _error(key, problem)
    return axes


def _input_axes(given: dict[str, Axes], inputs: Mapping[str, TensorSpec]) -> dict[str, Axes]:
    if not any(given.values()):
        raise _error(LENGTH_AXIS, 'names no axis; give one, such as "1"')
    if not inputs:  # `inferlane check` sees a config before the model's file completes it
        return {}
    common = given.pop(_UNNAMED, ())
    for name, tensor in inputs.items():
        given.setdefault(name, tuple(axis for axis in common if axis in _free_axes(tensor)))
    if axes := _for_model(LENGTH_AXIS, "input", given, inputs):
        return axes
    shapes = ", ".join(f"'{name}' is {show((-1, *t.dims))}" for name, t in inputs.items())
    raise _error(LENGTH_AXIS, f"finds no input with -1 on that axis; with the batch, {shapes}")


def _output_axes(given: dict[str, Axes], outputs: Mapping[str, TensorSpec]) -> dict[str, Axes]:
    """Nothing is guessed, since a size that equals the padded length may do so by chance."""
    if _UNNAMED in given:
        raise _error(OUTPUT_LENGTH_AXIS, 'must name each output, as in "logits=1, pooled=none"')
    if not outputs:
        return {}
    axes = _for_model(OUTPUT_LENGTH_AXIS, "output", given, outputs)
    for name, tensor in outputs.items():
        if name not in given and (free := _free_axes(tensor)):
            raise _error(
                LENGTH_AXIS,
                f"cannot tell whether output '{name}', which is {show((-1, *tensor.dims))} with "
                f'the batch, has the length of the inputs. Add "{name}={" ".join(map(str, free))}" '
                f"to the parameter {OUTPUT_LENGTH_AXIS} to trim it to each caller's length, or "
                f'"{name}=none" to send it whole',
            )
    return axes


def _for_model(
    key: str, kind: str, given: Mapping[str, Axes], tensors: Mapping[str, TensorSpec]
) -> dict[str, Axes]:
    """The settings count axes in `dims`, and the model sees `reshape`."""
    found = {}
    for name, axes in given.items():
        if name not in tensors:
            raise _error(key, f"names '{name}', which is no {kind}{suggestion(name, tensors)}")
        tensor = tensors[name]
        seen = dict(zip(_free_axes(tensor), _free_axes(tensor, reshaped=True), strict=True))
        if fixed := [axis for axis in axes if axis not in seen]:
            raise _error(
                key,
                f"needs -1 on axis {fixed[0]} of {kind} '{name}', which is "
                f"{show((-1, *tensor.dims))} with the batch",
            )
        if axes:
            found[name] = tuple(seen[axis] for axis in axes)
    return found


def _free_axes(tensor: TensorSpec, *, reshaped: bool = False) -> Axes:
    dims = tensor.reshape if reshaped and tensor.reshape is not None else tensor.dims
    return tuple(axis for axis, size in enumerate(dims, start=1) if size == -1)


def _pad_values(given: dict[str, str], padded: Mapping[str, TensorSpec]) -> dict[str, bytes]:
    common = given.pop(_UNNAMED, None)
    if padded and (name := next((name for name in given if name not in padded), None)):
        raise _error(PAD_VALUE, f"names '{name}', which is not padded{suggestion(name, padded)}")
    values = {name: _element(tensor, given.get(name, common)) for name, tensor in padded.items()}
    rest = [name for name in padded if name not in given]
    # A mask that is padded with the ids' value would change the answers without an error.
    if len(rest) > 1 and any(any(values[name]) for name in rest):
        raise _error(
            PAD_VALUE,
            f"would pad all of {rest} with {common}; name the inputs that it is for, as in "
            f'"{rest[0]}={common}"',
        )
    return values


def _element(tensor: TensorSpec, text: str | None) -> bytes:
    if tensor.datatype == BYTES:
        return (text or "").encode()
    text = "0" if text is None else text
    try:
        value: object
        if tensor.datatype == "BOOL":
            value = _BOOLEANS.get(text.lower())
        elif tensor.datatype.startswith(("FP", "BF")):
            value = _INFINITIES.get(text.lower()) or float(text)
        else:
            value = int(text)
        return elements.pack(tensor.datatype, [value])
    except ValueError:
        problem = f"is '{text}' for input '{tensor.name}', which {tensor.datatype} cannot hold"
        raise _error(PAD_VALUE, problem) from None


def _error(key: str, problem: str) -> ConfigError:
    return ConfigError(f"{key} {problem}", "parameters", key)
