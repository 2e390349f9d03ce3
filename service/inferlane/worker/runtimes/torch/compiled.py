"""Checks the inputs of an AOTInductor package, whose code would read past one that is too small.

torch's own checks are off unless a variable turns them on for the whole process. They then refuse
dynamic sizes of 0 and 1, and give the caller no reason. So we read them from the C++ source, which
is the only place where a package records its inputs.
"""

import re
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from inferlane.core.errors import invalid
from inferlane.core.spec import fits, show
from inferlane.worker.runtimes.tensors.module import TensorInfo
from inferlane.worker.runtimes.torch.tensors import DATATYPES

# How the source spells a dynamic size, once its brackets and `L`s are gone: s7, or -1 + 2*s7.
_SIZE = re.compile(r"(?:(-?\d+) \+ )?(?:(\d+)\*)?(s\d+)")


class CompiledInput(NamedTuple):
    info: TensorInfo
    bounds: list[tuple[int, int | None]]  # the least and the most of each dimension
    symbols: dict[int, tuple[int, int, str]]  # a dynamic size is offset + scale * symbol
    strides: dict[int, int]  # those that are fixed


def read_inputs(file: Path, names: Sequence[str]) -> list[CompiledInput]:
    """Empty if the package has no source, or one that does not describe just these inputs."""
    with zipfile.ZipFile(file) as archive:
        sources = [n for n in archive.namelist() if re.search(r"aotinductor/model/.*\.cpp$", n)]
        source = "".join(archive.read(name).decode(errors="replace") for name in sources)
    checks = re.findall(r"void check_input_\d+\(.*?^\}", source, re.DOTALL | re.MULTILINE)
    if len(checks) != len(names):
        return []
    try:
        inputs = [_read(name, check, source) for name, check in zip(names, checks, strict=True)]
    except (ValueError, KeyError, AttributeError):
        return []
    if not any(each.symbols for each in inputs):
        _infer_symbols(inputs, checks, source)
    return inputs


def _infer_symbols(inputs: list[CompiledInput], checks: list[str], source: str) -> None:
    """Older sources say only which dimension each symbol is read from.

    Any other dynamic dimension repeats a symbol, so it has the only one that has its range.
    """
    if re.search(r"int64_t \w+_size_\d+ =", source):  # a symbol is computed, and its range unknown
        return
    by_range = defaultdict(list)
    for each, check in zip(inputs, checks, strict=True):
        for size, axis in re.findall(r"(\w+_size\[(\d+)\]) < 2\)", check):
            read = re.search(rf"int64_t (s\d+) = {re.escape(size)};", source)
            by_range[each.bounds[int(axis)]].append((each, int(axis), read and read[1]))
    for dimensions in by_range.values():
        if len(symbols := [symbol for _, _, symbol in dimensions if symbol]) == 1:
            for each, axis, _ in dimensions:
                each.symbols[axis] = (0, 1, symbols[0])


def _read(name: str, check: str, source: str) -> CompiledInput:
    def by_axis(pattern: str) -> dict[int, int]:
        return {int(m["axis"]): int(m["value"]) for m in re.finditer(pattern, check)}

    [(variable, dtype)] = re.findall(r"(\w+)_expected_dtype = aoti_torch_dtype_(\w+)\(", check)
    fixed = by_axis(r"\((?P<value>\d+) != \w+_size\[(?P<axis>\d+)\]")
    strides = by_axis(r"\((?P<value>\d+) != \w+_stride\[(?P<axis>\d+)\]")
    least = by_axis(r"_size\[(?P<axis>\d+)\] < (?P<value>\d+)\)")
    most = by_axis(r"_size\[(?P<axis>\d+)\] > (?P<value>\d+)\)")
    symbols = {}
    if sizes := re.search(rf"assert_size_stride\({variable}, \{{(.*?)\}}", source):
        for axis, size in enumerate(re.sub(r"[L()]", "", sizes[1]).split(", ")):
            if found := _SIZE.fullmatch(size):
                symbols[axis] = (int(found[1] or 0), int(found[2] or 1), found[3])
    axes = range(1 + max([*fixed, *strides, *least, *most, *symbols], default=-1))
    shape = tuple(fixed.get(axis, -1) for axis in axes)
    bounds = []
    for axis in axes:
        offset, scale, _ = symbols.get(axis, (0, 1, ""))
        # torch gives every symbol a least of 2, yet its programs take 0 and 1.
        is_chosen = least.get(axis, 0) > offset + 2 * scale
        bounds.append((least[axis] if is_chosen else offset, most.get(axis)))
    info = TensorInfo(name, DATATYPES[getattr(torch, dtype)], shape)
    return CompiledInput(info, bounds, symbols, strides)


def conform(inputs: Sequence[CompiledInput], values: dict[str, Any]) -> dict[str, Any]:
    """The values, laid out as the code reads them. Raises InferenceError if they do not fit."""
    known: dict[str, tuple[int, str]] = {}  # each symbol's value, and the input that gave it
    for info, bounds, symbols, strides in inputs:
        name, tensor = info.name, values[info.name]
        label = f"the model's input {name} was compiled for"
        datatype = DATATYPES[tensor.dtype] if isinstance(tensor, torch.Tensor) else "BYTES"
        if datatype != info.datatype:
            raise invalid(f"{label} {info.datatype}, got {datatype}")
        shape, expected = tuple(tensor.shape), info.shape or ()
        if shape == (1,) and not expected:  # Triton's configs write a scalar so
            values[name] = tensor.reshape(())
            continue
        if not fits(shape, expected):
            raise invalid(f"{label} the shape {show(expected)}, got {show(shape)}")
        for axis, (size, (least, most)) in enumerate(zip(shape, bounds, strict=True)):
            if size < least or (most is not None and size > most):
                bound = f"at least {least}" if size < least else f"at most {most}"
                raise invalid(f"{label} {bound} in dimension {axis}, got {show(shape)}")
        for axis, (offset, scale, symbol) in symbols.items():
            value, other = known.setdefault(symbol, ((shape[axis] - offset) // scale, name))
            if shape[axis] != (size := offset + scale * value):
                raise invalid(
                    f"{label} {size} in dimension {axis}, to go with {other}; got {show(shape)}"
                )
        wrong = any(shape[axis] > 1 and tensor.stride(axis) != s for axis, s in strides.items())
        if wrong and tensor.numel():  # the example was transposed, or channels-last
            if len(strides) < len(shape):
                raise invalid(
                    f"{label} a layout that is not contiguous; compile it for one that is"
                )
            layout = [strides[axis] for axis in range(len(shape))]
            values[name] = tensor.new_empty_strided(shape, layout).copy_(tensor)
    return values
