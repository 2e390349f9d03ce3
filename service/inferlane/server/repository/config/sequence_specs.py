"""Checks `sequence_batching`, and freezes it as a `SequencePolicy`."""

import math
from collections import Counter
from pathlib import Path
from typing import Any, Final

import numpy as np

from inferlane.core import datatypes, strings
from inferlane.core.errors import ConfigError
from inferlane.core.spec import ControlSpec, SequencePolicy, StateSpec, fits, show
from inferlane.server.repository.config import files, settings
from inferlane_protocol import model_config_pb2 as pb

_FIELD: Final = "sequence_batching"
_STATE_FOLDER = "initial_state"
_FALSE_TRUE = {"int32_false_true": "INT32", "fp32_false_true": "FP32", "bool_false_true": "BOOL"}
_ID_TYPES = (pb.TYPE_UINT64, pb.TYPE_INT64, pb.TYPE_UINT32, pb.TYPE_INT32, pb.TYPE_STRING)
_MAX_STATE_ELEMENTS = 1 << 31


def sequence_policy(config: pb.ModelConfig, folder: Path) -> SequencePolicy | None:
    if not config.HasField(_FIELD):
        return None
    batching = config.sequence_batching
    direct = not batching.HasField("oldest")
    utilization = batching.direct.minimum_slot_utilization
    if not 0 <= utilization <= 1:
        problem = f"minimum_slot_utilization must be between 0 and 1, got {utilization:g}"
        raise ConfigError(problem, _FIELD, "direct", "minimum_slot_utilization")
    if batching.oldest.max_candidate_sequences < 0:
        raise ConfigError("max_candidate_sequences cannot be negative", _FIELD, "oldest")
    controls = tuple(
        _control(entry.name, control, _FIELD, "control_input", index)
        for index, entry in enumerate(batching.control_input)
        for control in entry.control
    )
    states = tuple(
        _state(state, folder, _FIELD, "state", index) for index, state in enumerate(batching.state)
    )
    inputs = [*(t.name for t in config.input), *(c.name for c in controls)]
    _refuse_repeats("control kind", [control.kind for control in controls])
    _refuse_repeats("input name", inputs + [state.input for state in states])
    _refuse_repeats("state output", [state.output for state in states])
    return SequencePolicy(
        batching.oldest.max_candidate_sequences or max(config.max_batch_size, 1),
        direct,
        batching.max_sequence_idle_microseconds / 1e6,
        round(utilization, 6),  # it is a 32-bit float
        controls,
        states,
        batching.iterative_sequence,
        settings.flag(config, settings.END_WITH_STREAM),
    )


def _refuse_repeats(what: str, names: list[Any]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ConfigError(f"the {what} '{name}' is used {count} times; once is allowed", _FIELD)


def _control(
    name: str, control: pb.ModelSequenceBatching.Control, *where: str | int
) -> ControlSpec:
    if not name:
        raise ConfigError("a control input needs a name", *where)
    if control.kind not in control.Kind.values():
        raise ConfigError(f"control '{name}' has the unknown kind {control.kind}", *where)
    kind: Any = control.Kind.Name(control.kind).removeprefix("CONTROL_SEQUENCE_")
    given = [(field, getattr(control, field)) for field in _FALSE_TRUE if getattr(control, field)]
    if kind == "CORRID":
        if given or control.data_type not in _ID_TYPES:
            names = ", ".join(map(pb.DataType.Name, _ID_TYPES))
            raise ConfigError(f"control '{name}' takes only a data_type, one of {names}", *where)
        return ControlSpec(name, kind, _datatype(control.data_type))
    if len(given) != 1 or len(given[0][1]) != 2:
        raise ConfigError(
            f"control '{name}' needs exactly two values in one of {', '.join(_FALSE_TRUE)}", *where
        )
    datatype = _FALSE_TRUE[given[0][0]]
    values = (np.array(value, datatypes.STORAGE[datatype]).tobytes() for value in given[0][1])
    return ControlSpec(name, kind, datatype, tuple(values))


def _state(state: pb.ModelSequenceBatching.State, folder: Path, *where: str | int) -> StateSpec:
    datatype, dims = _datatype(state.data_type), tuple(state.dims)
    if not (state.input_name and state.output_name) or datatype not in datatypes.STORAGE:
        raise ConfigError("a state needs an input_name, an output_name and a data_type", *where)
    label = f"the initial state of '{state.input_name}'"
    if len(state.initial_state) > 1:
        raise ConfigError(f"{label} is given twice", *where, "initial_state")
    initial = next(iter(state.initial_state), None)
    shape = tuple(initial.dims) if initial else tuple(1 if size == -1 else size for size in dims)
    count = math.prod(shape)
    if not fits(shape, dims) or min(shape, default=0) < 0 or count > _MAX_STATE_ELEMENTS:
        problem = f"{label} needs fixed dims that fit {show(dims)}, got {show(shape)}"
        raise ConfigError(problem, *where, "initial_state")
    if initial and initial.data_type != state.data_type:
        raise ConfigError(f"{label} must have the state's data_type", *where, "initial_state")
    is_text = datatype == datatypes.BYTES
    size = count * (strings.PREFIX_SIZE if is_text else datatypes.STORAGE[datatype].itemsize)
    data = bytes(size)
    if initial and initial.HasField("data_file"):
        data = files.read(folder / _STATE_FOLDER / initial.data_file, *where, "initial_state")
        try:
            if is_text:
                strings.unpack(data, count)
            elif len(data := data[:size]) < size:  # Triton takes what it needs from a longer file
                raise ValueError(f"got {len(data)} of {size} bytes")
        except ValueError as cause:
            raise ConfigError(f"{label} needs {count} elements, {cause}", *where) from None
    return StateSpec(state.input_name, state.output_name, datatype, dims, shape, data)


def _datatype(number: pb.DataType.ValueType) -> str:
    known = number in pb.DataType.values()
    return datatypes.from_config_name(pb.DataType.Name(number)) if known else ""
