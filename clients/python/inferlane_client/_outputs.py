"""Turns a reply into values of the kind that the caller passed."""

import contextlib
import json
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from inferlane_client._arrays import BF16, BYTES, Array, to_array
from inferlane_client._inputs import first_element, is_torch
from inferlane_client._messages import (
    JSON_TYPE,
    Parameter,
    Reply,
    Request,
    Tensor,
    is_hosted,
    tensor_parameter,
)


class Outputs(tuple[Any, ...]):
    """One response: a tuple in the model's order, which names index too.

    An output that the response lacks is None.
    """

    names: tuple[str, ...] = ()
    parameters: Mapping[str, Parameter] = {}
    request_id = ""
    final = True
    """In a session, whether this is its request's last response."""

    def __getitem__(self, key: str | SupportsIndex | slice) -> Any:
        return self.as_dict()[key] if isinstance(key, str) else super().__getitem__(key)

    def as_dict(self) -> dict[str, Any]:
        return dict(zip(self.names, self, strict=True))

    def __repr__(self) -> str:
        return f"Outputs({self.as_dict()})"


class InputStyle(NamedTuple):
    """The Python types of a call's inputs, which decide those of its outputs."""

    device: Any = None  # the device of the first torch tensor
    strings: type | None = None  # str, bytes or dict, if they came outside an array
    is_single: bool = False  # every string came by itself, not in a list

    @classmethod
    def of(cls, values: Iterable[Any]) -> "InputStyle":
        device, strings, is_single = None, None, True
        for value in values:
            first = first_element(value)
            if is_torch(value):
                device = device or value.device
            elif kinds := [kind for kind in (str, bytes, dict) if isinstance(first, kind)]:
                strings = strings or kinds[0]
                is_single &= first is value
        return cls(device, strings, is_single)


class ReplyReader:
    """Reads the replies to one request, without keeping its input tensors alive."""

    def __init__(self, request: Request, style: InputStyle) -> None:
        self._shapes = {tensor.name: tensor.shape for tensor in request.model.outputs}
        self._names = request.options.outputs
        if not self._names and not is_hosted(request.model):
            self._names = tuple(self._shapes)
        self._style = style
        self._is_hosted = is_hosted(request.model)

    def outputs(self, reply: Reply) -> Outputs:
        values = {tensor.name: self._value(tensor, reply) for tensor in reply.outputs}
        names = (self._names or tuple(values)) if values else ()
        outputs = Outputs(values.get(name) for name in names)
        outputs.names, outputs.parameters = names, reply.parameters
        outputs.request_id, outputs.final = reply.id, reply.final
        return outputs

    def result(self, reply: Reply) -> Any:
        """As a torch module returns it: a lone output is not in a tuple."""
        outputs = self.outputs(reply)
        return outputs if len(outputs) > 1 else next(iter(outputs), None)

    def _value(self, tensor: Tensor, reply: Reply) -> Any:
        array = to_array(tensor)
        if tensor.datatype == BYTES:
            mark = reply.parameters.get(tensor_parameter("content_type", tensor.name))
            if mark == JSON_TYPE and array.size == 1:
                return _converted(array.item(), dict)
            return self._strings(tensor.name, array)
        if self._style.device is None:
            return array
        torch = sys.modules["torch"]
        dtype = torch.bfloat16 if tensor.datatype == BF16 else None
        return torch.from_numpy(array).to(device=self._style.device, dtype=dtype)

    def _strings(self, name: str, array: Array) -> Any:
        kind, declared = self._style.strings, self._shapes.get(name, array.shape)
        if kind is None:
            return array
        if kind is dict and self._is_hosted and name != "response":
            # A hosted model marks its JSON outputs, so this unmarked one is plain text.
            kind = str
        converted = np.empty(array.size, object)
        for index, element in enumerate(array.flat):
            converted[index] = _converted(element, kind)
        # The declared shape decides, so that a list which happens to hold one string stays a list.
        shape = array.shape[:-1] if declared[-1:] == (1,) == array.shape[-1:] else array.shape
        is_one = all(size == 1 for size in (declared[1:] or declared))
        if self._style.is_single and is_one and array.size == 1:
            return converted[0]
        return converted.reshape(shape if shape else array.shape).tolist()


def _converted(element: bytes, kind: type) -> Any:
    """What cannot be converted stays as it is."""
    value: Any = element
    with contextlib.suppress(ValueError):
        if kind is not bytes:
            value = element.decode()
        if kind is dict:
            value = json.loads(value)
    return value
