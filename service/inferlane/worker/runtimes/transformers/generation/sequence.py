"""One request to generate: its tokens so far, and the text that it has yet to send."""

import functools
from collections.abc import Collection
from typing import Any

from inferlane.core.request import Parameter
from inferlane.core.text_models import COMPLETION_TOKENS, FINISH_REASON, PROMPT_TOKENS, TEXT_OUTPUT
from inferlane.worker.runtimes.base import LoneTask
from inferlane.worker.runtimes.transformers.generation.detokenizer import Detokenizer, StopFinder
from inferlane.worker.runtimes.transformers.generation.parameters import SamplingParameters
from inferlane.worker.runtimes.transformers.generation.sampler import Sampler
from inferlane.worker.runtimes.transformers.tensors import text_array


class Sequence:
    """It never waits for its client: text that the client has no room for joins the next piece."""

    def __init__(
        self,
        task: LoneTask,
        prompt: list[int],
        max_length: int,
        parameters: SamplingParameters,
        eos_ids: Collection[int],
        tokenizer: Any,
        *,
        streams: bool,
        echo: str,
    ) -> None:
        self.task = task
        self.tokens = prompt  # and then those that are generated
        self.prompt_length = len(prompt)
        self.max_length = max_length
        self.finish_reason = ""
        self.last_token_at = task.arrived
        self._end_ids = {*parameters.stop_token_ids, *(() if parameters.ignore_eos else eos_ids)}
        self.sampler = Sampler(parameters, prompt, self._end_ids)
        self._parameters = parameters
        self._streams = streams
        self._unsent = [echo] if echo else []
        decode = functools.partial(
            tokenizer.decode,
            skip_special_tokens=parameters.skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )
        self._detokenizer = Detokenizer(decode, prompt)
        self._stops = StopFinder(parameters.stop, parameters.include_stop_str_in_output)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def add(self, token: int) -> None:
        self.tokens.append(token)
        parameters, is_end = self._parameters, token in self._end_ids
        is_last = is_end or len(self.tokens) >= self.max_length
        is_shown = not is_end or parameters.include_stop_str_in_output
        text = self._detokenizer.add(token) if is_shown else ""
        if is_last:
            text += self._detokenizer.rest()
        text = self._stops.add(text, may_stop=self.generated >= parameters.min_tokens)
        if is_last or self._stops.has_stopped:
            self.finish_reason = "stop" if is_end or self._stops.has_stopped else "length"
            text += self._stops.held
        if text:
            self._unsent.append(text)

    def send(self) -> bool:
        """Send what is due, unless the client has no room for it. Returns whether it had."""
        if not (self.finish_reason or (self._streams and self._unsent)):
            return True
        if not self.task.has_room():
            return False
        outputs = [(TEXT_OUTPUT, text_array(["".join(self._unsent)]))]
        self._unsent.clear()
        summary = self._summary() if self.finish_reason else None
        self.task.respond([*outputs], summary, final=bool(summary), flush=False)
        return True

    def _summary(self) -> dict[str, Parameter]:
        return {
            FINISH_REASON: self.finish_reason,
            PROMPT_TOKENS: self.prompt_length,
            COMPLETION_TOKENS: self.generated,
        }
