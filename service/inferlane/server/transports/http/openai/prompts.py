"""Reads the bodies of the two completion routes, and makes a request of each choice."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from inferlane.core import strings
from inferlane.core.datatypes import BYTES
from inferlane.core.request import Request, Tensor
from inferlane.core.text_models import APPLY_CHAT_TEMPLATE, SAMPLING_PARAMETERS, STREAM, TEXT_INPUT
from inferlane.server.transports.http.openai import options
from inferlane.server.transports.http.openai.errors import bad_option
from inferlane.server.transports.http.openai.options import ignored, typed, unsupported

_MAX_CHOICES = 128
_MAX_MESSAGES = 1 << 14  # and parts of one
_COMPLETION_TOKENS = 16
# Spreads the choices' seeds, so that calls with the seeds 1, 2 and 3 do not share their choices.
_SEED_STRIDE = 0x9E3779B1

# The model checks these. They are OpenAI's, and then vLLM's.
_SAMPLING = (
    *("temperature", "top_p", "stop", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("top_k", "min_p", "min_tokens", "repetition_penalty", "ignore_eos", "stop_token_ids"),
    *("include_stop_str_in_output", "skip_special_tokens"),
)
_STREAM_OPTIONS: options.Table = {
    "include_usage": typed(bool),
    "include_obfuscation": ignored,
    "continuous_usage_stats": unsupported(False),
}
_BOTH: options.Table = {
    **options.COMMON,
    **dict.fromkeys(_SAMPLING, options.as_json),
    "max_tokens": options.positive,
    "seed": options.integer,
    "n": options.positive,
    "stream": typed(bool),
    "stream_options": options.nested(_STREAM_OPTIONS),
    **dict.fromkeys(("metadata", "store", "service_tier", "safety_identifier"), ignored),
    **dict.fromkeys(
        ("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"), ignored
    ),
    "response_format": unsupported({"type": "text"}),
    "best_of": unsupported(1),
    "echo": unsupported(False),
    "logprobs": unsupported(False),
    "use_beam_search": unsupported(False),
    "length_penalty": unsupported(1, 1.0),
}
_COMPLETION: options.Table = {
    **_BOTH,
    "prompt": options.texts(_MAX_CHOICES),
    "suffix": unsupported(""),
}
_PART: options.Table = {
    "type": options.one_of("text"),
    "text": options.text,
    **dict.fromkeys(("cache_control", "prompt_cache_breakpoint"), ignored),
}


def _part(name: str, value: Any) -> Any:
    if isinstance(value, dict):  # first, so that an image is refused for what it is
        _PART["type"](f"{name}.type", value.get("type"))
    return options.nested(_PART, "text")(name, value)["text"]


def _content(name: str, value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(options.listed(_part, _MAX_MESSAGES)(name, value))
    return options.text(name, value)


# Chat templates know `developer` by its older name.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_MESSAGE: options.Table = {
    "role": options.one_of(*_ROLES),
    "content": _content,
    "name": options.text,
    "annotations": ignored,
    "tool_calls": unsupported([]),
    **dict.fromkeys(("tool_call_id", "function_call", "audio", "refusal"), unsupported()),
}


def _message(name: str, value: Any) -> dict[str, str]:
    found = options.nested(_MESSAGE, "role", "content")(name, value)
    kept = {key: found[key] for key in ("content", "name") if key in found}
    return {"role": _ROLES[found["role"]], **kept}


_CHAT: options.Table = {
    **_BOTH,
    "messages": options.listed(_message, _MAX_MESSAGES),
    "max_completion_tokens": options.positive,
    "top_logprobs": unsupported(0),
    "modalities": unsupported(["text"]),
    "verbosity": unsupported("medium"),
    "reasoning_effort": unsupported(),
    **dict.fromkeys(("audio", "moderation", "web_search_options"), unsupported()),
    **dict.fromkeys(("tools", "functions"), unsupported([])),
    # With no tools to choose from, "auto" is "none".
    **dict.fromkeys(("tool_choice", "function_call"), unsupported("none", "auto")),
    "parallel_tool_calls": ignored,
    "prediction": ignored,  # it is only a hint for speed
    "add_generation_prompt": unsupported(True),
    "continue_final_message": unsupported(False),
    "chat_template_kwargs": unsupported({}),
}


class Generation(NamedTuple):
    """What a call asks for. The choices of one prompt have consecutive indexes."""

    model: str
    is_chat: bool
    prompts: list[bytes]
    n: int
    sampling: bytes  # the members of a JSON object
    seed: int | None
    stream: bool
    include_usage: bool
    params: dict[str, str]  # the caller's names for the model's

    def requests(self) -> Iterator[Request]:
        for number, prompt in enumerate(self.prompts):
            text = strings.pack([prompt])
            for index in range(number * self.n, (number + 1) * self.n):
                yield Request(
                    [
                        Tensor(TEXT_INPUT, BYTES, (1,), text),
                        Tensor(SAMPLING_PARAMETERS, BYTES, (1,), self._sampling_of(index)),
                        Tensor(STREAM, "BOOL", (1,), bytes([self.stream])),
                        Tensor(APPLY_CHAT_TEMPLATE, "BOOL", (1,), bytes([self.is_chat])),
                    ]
                )

    def _sampling_of(self, index: int) -> bytes:
        # Unlike a sum, XOR keeps a 64-bit seed in its range.
        seed = b"" if self.seed is None else b',"seed":%d' % (self.seed ^ index * _SEED_STRIDE)
        return strings.pack([b"{%b%b}" % (self.sampling, seed)])


def read_completion(data: bytes) -> Generation:
    """Raises InferenceError, like `read_chat`."""
    given = options.read_body(data, _COMPLETION, "prompt")
    limit = given.get("max_tokens", _COMPLETION_TOKENS)
    return _generation(given, given["prompt"], limit, {TEXT_INPUT: "prompt"})


def read_chat(data: bytes) -> Generation:
    given = options.read_body(data, _CHAT, "messages")
    name = "max_completion_tokens" if "max_completion_tokens" in given else "max_tokens"
    limit = given.get(name)
    if given.get("max_tokens", limit) != limit:
        raise bad_option("max_tokens", "differs from 'max_completion_tokens'; give only one")
    params = {TEXT_INPUT: "messages", APPLY_CHAT_TEMPLATE: "messages", "max_tokens": name}
    return _generation(given, [options.as_json("messages", given["messages"])], limit, params)


def _generation(
    given: dict[str, Any], prompts: list[bytes], max_tokens: int | None, params: dict[str, str]
) -> Generation:
    n = given.get("n", 1)
    if n * len(prompts) > _MAX_CHOICES:
        problem = f"times the number of prompts must be at most {_MAX_CHOICES}"
        raise bad_option("n", f"{problem}, got {n} times {len(prompts)}")
    sampling = {key: given[key] for key in _SAMPLING if key in given}
    sampling["max_tokens"] = options.as_json("max_tokens", max_tokens)
    return Generation(
        model=given["model"],
        is_chat="messages" in given,
        prompts=prompts,
        n=n,
        sampling=b",".join(b'"%b":%b' % (key.encode(), value) for key, value in sampling.items()),
        seed=given.get("seed"),
        stream=given.get("stream", False),
        include_usage=given.get("stream_options", {}).get("include_usage", False),
        params=params,
    )
