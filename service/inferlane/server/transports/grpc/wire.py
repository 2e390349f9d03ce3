"""Takes the raw tensors out of a large `ModelInferRequest`. Protobuf would copy each twice."""

from inferlane.core.request import part_of
from inferlane_protocol.inference_pb2 import ModelInferRequest

_LENGTH_DELIMITED = 2
_RAW_INPUT = ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | _LENGTH_DELIMITED
_MAX_FIELDS = 256


def split_raw(data: bytes) -> tuple[bytes, list[bytes | memoryview]] | None:
    """The rest of the message, and its raw inputs. None leaves an odd message to protobuf."""
    rest: list[bytes] = []
    raw: list[bytes | memoryview] = []
    position = 0
    for _ in range(_MAX_FIELDS):
        if position == len(data):
            return b"".join(rest), raw
        tag, length, start = data[position], 0, position + 1
        if tag & 0x87 != _LENGTH_DELIMITED:
            return None
        for index, byte in enumerate(data[start : start + 5]):
            length |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                start += index + 1
                break
        else:
            return None
        if (end := start + length) > len(data):
            return None
        if tag == _RAW_INPUT:
            raw.append(part_of(data, start, end))
        else:
            rest.append(data[position:end])
        position = end
    return None
