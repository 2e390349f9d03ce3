"""Reads a request to generate: its prompt or chat, its limits and its sampling parameters."""

from typing import Any, cast

from inferlane.core import documents
from inferlane.core.arrays import HostArray
from inferlane.core.errors import InferenceError, describe
from inferlane.core.request import Parameter
from inferlane.core.text_models import (
    APPLY_CHAT_TEMPLATE,
    CONTEXT_LENGTH_EXCEEDED,
    SAMPLING_PARAMETERS,
    STREAM,
    TEXT_INPUT,
)
from inferlane.worker.runtimes.base import LoneTask
from inferlane.worker.runtimes.tensors.module import decode_text
from inferlane.worker.runtimes.transformers.generation.parameters import (
    ParameterReader,
    SamplingParameters,
)
from inferlane.worker.runtimes.transformers.generation.sequence import Sequence
from inferlane.worker.runtimes.transformers.loading import Pretrained
from inferlane.worker.runtimes.transformers.refusals import Refusal
from inferlane.worker.runtimes.transformers.tensors import Declared
from inferlane.worker.runtimes.transformers.texts import shorten

_EXCLUDE_INPUT = "exclude_input_in_output"
INPUTS = (
    Declared(TEXT_INPUT),
    Declared(STREAM, "BOOL", optional=True),
    Declared(SAMPLING_PARAMETERS, optional=True),
    Declared(_EXCLUDE_INPUT, "BOOL", optional=True),
    Declared(APPLY_CHAT_TEMPLATE, "BOOL", optional=True),
)
# What a request takes from the model's generation config unless it says otherwise, as on vLLM.
MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class RequestReader:
    def __init__(self, pretrained: Pretrained, vocabulary: int, context: int, limit: str) -> None:
        """`limit` says what sets the context, for messages."""
        self._tokenizer = tokenizer = pretrained.tokenizer
        self._vocabulary = vocabulary
        self._context = context
        self._limit = limit
        saved = pretrained.model.generation_config.to_diff_dict()
        defaults = {name: saved[name] for name in MODEL_DEFAULTS if saved.get(name) is not None}
        self._parameters = ParameterReader(defaults, vocabulary)
        eos = saved.get("eos_token_id", tokenizer.eos_token_id)
        self._eos_ids = self._known(eos if isinstance(eos, list) else [eos])
        # A chat template may end a turn with a token that the generation config lacks.
        self._chat_eos_ids = self._eos_ids + self._known([tokenizer.eos_token_id])
        self._start = self._known([saved.get("bos_token_id"), tokenizer.bos_token_id])[:1]

    def read(self, task: LoneTask) -> Sequence:
        """Raises InferenceError."""
        inputs: dict[str, Any] = {}
        for name, array in cast(list[tuple[str, HostArray]], task.take_inputs()):
            inputs[name] = (
                array.values.item() if array.datatype == "BOOL" else decode_text(name, array)[0]
            )
        parameters = self._parameters.read(_sampling(inputs, task.header.parameters))
        is_chat = inputs.get(APPLY_CHAT_TEMPLATE, False)
        text = self._render_chat(inputs[TEXT_INPUT]) if is_chat else inputs[TEXT_INPUT]
        prompt = self._tokenize(text, is_chat)
        return Sequence(
            task,
            prompt,
            len(prompt) + self._max_tokens(parameters, len(prompt)),
            parameters,
            self._chat_eos_ids if is_chat else self._eos_ids,
            self._tokenizer,
            streams=inputs.get(STREAM, False),
            echo="" if inputs.get(_EXCLUDE_INPUT, True) else text,
        )

    def _known(self, ids: list[int | None]) -> list[int]:
        return [token for token in ids if token is not None and 0 <= token < self._vocabulary]

    def _render_chat(self, document: str) -> str:
        if not self._tokenizer.chat_template:
            problem = "the model has no chat template, so it takes a plain prompt and no messages"
            raise Refusal(TEXT_INPUT, problem)
        messages = _parse(TEXT_INPUT, document)
        if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
            problem = "a chat must be a list of objects, each with the texts 'role' and 'content'"
            raise Refusal(TEXT_INPUT, problem)
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
            text.encode()  # JSON can hold a lone surrogate, which no tokenizer takes
        except Exception as error:  # a template can raise anything
            problem = f"the model's chat template cannot take the messages: {describe(error)}"
            raise Refusal(TEXT_INPUT, problem) from None
        return text

    def _tokenize(self, text: str, is_chat: bool) -> list[int]:
        part = shorten(self._tokenizer, text, self._context)
        # A chat template writes the special tokens itself.
        ids = self._tokenizer(part, add_special_tokens=not is_chat)["input_ids"] or [*self._start]
        if not ids:
            raise Refusal(
                TEXT_INPUT, "the prompt is empty, and the model has no token to start with"
            )
        if len(ids) >= self._context:
            count = f"{'over ' * (part != text)}{len(ids)} tokens"
            problem = f"the prompt has {count}, which leaves no room for an answer in {self._limit}"
            raise Refusal(TEXT_INPUT, problem, CONTEXT_LENGTH_EXCEEDED)
        if max(ids) >= self._vocabulary:
            token = self._tokenizer.convert_ids_to_tokens(max(ids))
            raise Refusal(TEXT_INPUT, f"the prompt has the token {token!r}, which the model lacks")
        return ids

    def _max_tokens(self, parameters: SamplingParameters, prompt_length: int) -> int:
        room = self._context - prompt_length
        count = room if parameters.max_tokens is None else parameters.max_tokens
        if count > room:
            problem = (
                f"the prompt's {prompt_length} tokens and max_tokens of {count} do not fit in "
                f"{self._limit}; max_tokens can be at most {room}"
            )
            raise Refusal("max_tokens", problem, CONTEXT_LENGTH_EXCEEDED)
        if parameters.min_tokens > count:
            problem = f"'min_tokens' is {parameters.min_tokens}, but max_tokens is only {count}"
            raise Refusal("min_tokens", problem)
        return count


def _sampling(inputs: dict[str, Any], parameters: dict[str, Parameter]) -> dict[str, Any]:
    """The request's own parameters count too, as the HTTP route `generate` sends them."""
    if not inputs.get(SAMPLING_PARAMETERS):
        return {name: value for name, value in parameters.items() if name != "id"}
    given = _parse(SAMPLING_PARAMETERS, inputs[SAMPLING_PARAMETERS])
    if not isinstance(given, dict):
        raise Refusal(SAMPLING_PARAMETERS, f"'{SAMPLING_PARAMETERS}' must be a JSON object")
    return {
        name: parameters[name] for name in SamplingParameters._fields if name in parameters
    } | given


def _parse(name: str, document: str) -> Any:
    try:
        return documents.parse(document.encode())
    except InferenceError as error:
        raise Refusal(name, f"'{name}' must be JSON; {error}") from None


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(
        isinstance(message.get(key), str) for key in ("role", "content")
    )
