"""A request's sampling parameters, under vLLM's names."""

import contextlib
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from inferlane.core.documents import shown
from inferlane.core.errors import suggestion
from inferlane.worker.runtimes.transformers.refusals import Refusal

_MAX_STOPS, _MAX_STOP_LENGTH = 64, 1024
_INT64 = 1 << 63


class SamplingParameters(NamedTuple):
    max_tokens: int | None = 16  # None for as many as the context has room for
    min_tokens: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 and -1 mean all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = {}
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    n: int = 1


# Each reader raises ValueError, with what the value must be.


def _number(low: float, high: float, *, is_whole: bool = False) -> Callable[[Any], Any]:
    def read(value: Any) -> float:
        if isinstance(value, str):  # as Triton's own clients for vLLM send numbers
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(value)
        is_number = type(value) in (int, float) and low <= value <= high
        if is_number and not is_whole:
            return float(value)
        if is_number and value == math.floor(value):
            return int(value)
        bounds = f"of at least {low}" if high == _INT64 else f"from {low} to {high}"
        raise ValueError(f"a {'whole ' * is_whole}number {bounds}")

    return read


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def _one(value: Any) -> int:
    if value not in (1, "1"):
        raise ValueError("1, so send a request for each answer")
    return 1


def _stops(value: Any) -> tuple[str, ...]:
    stops = value if isinstance(value, list) else [value]
    are_texts = all(isinstance(stop, str) and 0 < len(stop) <= _MAX_STOP_LENGTH for stop in stops)
    if not are_texts or len(stops) > _MAX_STOPS:
        raise ValueError(f"up to {_MAX_STOPS} texts, each of 1 to {_MAX_STOP_LENGTH} characters")
    return tuple(stops)


class ParameterReader:
    """`defaults` are those of the model's own generation config."""

    def __init__(self, defaults: Mapping[str, Any], vocabulary: int) -> None:
        self._defaults = SamplingParameters(**defaults)
        self._vocabulary = vocabulary
        self._token_id = _number(0, vocabulary - 1, is_whole=True)
        self._readers: dict[str, Callable[[Any], Any]] = {
            "max_tokens": _number(1, _INT64, is_whole=True),
            "min_tokens": _number(0, _INT64, is_whole=True),
            "temperature": _number(0, 100),
            "top_k": _number(-1, _INT64, is_whole=True),
            "top_p": _number(0, 1),
            "min_p": _number(0, 1),
            "seed": _number(-_INT64, 2 * _INT64, is_whole=True),
            "presence_penalty": _number(-2, 2),
            "frequency_penalty": _number(-2, 2),
            "repetition_penalty": _number(0.01, 100),
            "logit_bias": self._biases,
            "stop": _stops,
            "stop_token_ids": self._token_ids,
            "include_stop_str_in_output": _flag,
            "ignore_eos": _flag,
            "skip_special_tokens": _flag,
            "n": _one,
        }

    def read(self, given: Mapping[str, Any]) -> SamplingParameters:
        """Raises Refusal. A null leaves the default, except that it lifts `max_tokens`."""
        values: dict[str, Any] = {}
        for name, value in given.items():
            if value is None:
                values |= {name: None} if name == "max_tokens" else {}
                continue
            if name not in self._readers:
                hint = suggestion(name, self._readers)
                raise Refusal(
                    name[:200], f"the sampling parameter '{name[:200]}' is not supported{hint}"
                )
            try:
                values[name] = self._readers[name](value)
            except ValueError as expected:
                raise Refusal(name, f"'{name}' must be {expected}, got {shown(value)}") from None
        return self._defaults._replace(**values)

    def _token_ids(self, value: Any) -> tuple[int, ...]:
        with contextlib.suppress(ValueError):
            if isinstance(value, list) and len(value) <= _MAX_STOPS:
                return tuple(map(self._token_id, value))
        raise ValueError(f"a list of up to {_MAX_STOPS} token ids below {self._vocabulary}")

    def _biases(self, value: Any) -> dict[int, float]:
        with contextlib.suppress(ValueError):
            if isinstance(value, dict):
                bias = _number(-100, 100)
                return {self._token_id(token): bias(amount) for token, amount in value.items()}
        raise ValueError(
            f"an object from token ids below {self._vocabulary} to numbers from -100 to 100"
        )
