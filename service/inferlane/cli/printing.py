"""Shows a response of `inferlane infer`."""

import base64
import json
import math
from typing import Any

import numpy as np

from inferlane.server.observability.log_settings import plain
from inferlane_client import Outputs

# Not worth printing: an ensemble sets the first three on every response, and the rest are internal.
_HIDDEN_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end", "inferlane.")


def as_json(response: Outputs) -> str:
    outputs = {name: _jsonable(value) for name, value in _present(response).items()}
    return json.dumps({"outputs": outputs, "parameters": _jsonable(dict(response.parameters))})


def as_text(response: Outputs) -> str:
    lines = [_line(name, value) for name, value in _present(response).items()]
    lines += [
        f"({key} = {json.dumps(value, ensure_ascii=False)})"
        for key, value in response.parameters.items()
        if not key.startswith(_HIDDEN_PARAMETERS)
    ]
    return "\n".join(map(plain, "\n".join(lines).split("\n")))


def _present(response: Outputs) -> dict[str, Any]:
    return {name: value for name, value in response.as_dict().items() if value is not None}


def _line(name: str, value: Any) -> str:
    if not isinstance(value, np.ndarray) or value.dtype == object:
        return f"{name}: {json.dumps(_jsonable(value, is_short=True), ensure_ascii=False)}"
    body = np.array2string(value, 100, separator=", ", threshold=200)
    gap = "\n" if "\n" in body else " "
    return f"{name} ({value.dtype}, {'x'.join(map(str, value.shape)) or 'scalar'}):{gap}{body}"


def _jsonable(value: Any, is_short: bool = False) -> Any:
    """Converts arrays, bytes, NaN and infinity, which strict JSON cannot hold."""
    if isinstance(value, np.ndarray):
        # By way of text, so that a float32 0.1 is not 0.10000000149011612.
        value = (value.astype(str).astype(float) if value.dtype.kind == "f" else value).tolist()
    if isinstance(value, list):
        return [_jsonable(item, is_short) for item in value]
    if isinstance(value, dict):
        return {key: _jsonable(item, is_short) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return (
                f"<{len(value)} bytes>" if is_short else {"b64": base64.b64encode(value).decode()}
            )
    return value
