"""Loads a language model, sizes its cache, and hands its requests to an engine."""

import collections.abc
import logging
import os
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, cast

import torch
import transformers

from inferlane.core.errors import InferenceError, LoadError
from inferlane.core.text_models import TEXT_OUTPUT
from inferlane.worker.runtimes.base import Config, LoneTask, Services, Task
from inferlane.worker.runtimes.transformers.folder import ModelFolder
from inferlane.worker.runtimes.transformers.generation.decoder import Decoder
from inferlane.worker.runtimes.transformers.generation.engine import Engine
from inferlane.worker.runtimes.transformers.generation.requests import INPUTS, RequestReader
from inferlane.worker.runtimes.transformers.generation.scheduler import Scheduler
from inferlane.worker.runtimes.transformers.loading import (
    Pretrained,
    load_pretrained,
)
from inferlane.worker.runtimes.transformers.refusals import refuse
from inferlane.worker.runtimes.transformers.settings import Settings
from inferlane.worker.runtimes.transformers.tensors import Declared, declare

_CPU_CACHE_BYTES = 2 << 30
_MAX_RUNNING = {"cpu": 64, "cuda": 256}
# Each prompt token in a step delays the next token of every answer.
_MAX_PROMPT_TOKENS = {"cpu": 128, "cuda": 2048}
_MAX_WAITING = 1024
_MAX_SLOTS = 1 << 22
# The settings of a generation config that would change what `generate` gives.
_NOT_APPLIED = (
    *("bad_words_ids", "begin_suppress_tokens", "suppress_tokens", "sequence_bias", "stop_strings"),
    *("forced_bos_token_id", "forced_eos_token_id", "min_length", "min_new_tokens"),
    *("no_repeat_ngram_size", "typical_p"),
)


class GeneratorRunner:
    """Implements `Runner`."""

    def __init__(
        self,
        folder: ModelFolder,
        settings: Settings,
        device: torch.device,
        name: str,
        services: Services,
    ) -> None:
        # One thread loads the model and runs it. Each thread that computes gets OpenMP threads of
        # its own, and even idle ones make a step a fifth slower.
        self._thread = ThreadPoolExecutor(1, f"{name} engine")
        self._is_started = False
        if device.type == "cuda":
            self._thread.submit(services.devices[device.index].device.make_current).result()
        loading = self._thread.submit(copy_context().run, _load, folder, settings, device)
        pretrained, decoder = loading.result()
        max_running = settings.max_running_requests or _MAX_RUNNING[device.type]
        context = _context(pretrained)
        budget = settings.kv_cache_bytes or _default_cache_bytes(device)
        slots = min(budget // decoder.token_bytes, max_running * context, _MAX_SLOTS)
        if slots < 2:
            raise LoadError(
                f"inferlane.kv_cache_bytes is {budget}, but each token takes {decoder.token_bytes}"
            )
        decoder.allocate(slots)
        limit = f"the model's context of {context} tokens"
        if slots < context:
            limit = f"the context of {slots} tokens that inferlane.kv_cache_bytes allows"
        self._reader = RequestReader(pretrained, decoder.vocabulary, min(slots, context), limit)
        services.log(
            logging.INFO, f"its cache holds {slots} tokens, and a request must fit in {limit}"
        )
        saved = pretrained.model.generation_config.to_diff_dict()
        if ignored := [key for key in _NOT_APPLIED if saved.get(key)]:
            services.log(logging.WARNING, f"its generation config sets {ignored}, with no effect")
        max_prompt_tokens = settings.max_batch_tokens or _MAX_PROMPT_TOKENS[device.type]
        self._engine = Engine(
            decoder, Scheduler(slots, max_running, max_prompt_tokens), name, services
        )

    def complete(self, config: Config) -> Config:
        if config["max_batch_size"]:
            raise LoadError(
                "a model that generates takes one prompt a request, so max_batch_size must be 0; "
                "inferlane.max_running_requests limits its batch"
            )
        batching = config.get("dynamic_batching", {})
        policy = batching.get("default_queue_policy", {})
        policy = policy | {"max_queue_size": policy.get("max_queue_size") or _MAX_WAITING}
        return config | {
            "input": declare(config, "input", INPUTS),
            "output": declare(config, "output", [Declared(TEXT_OUTPUT)]),
            "model_transaction_policy": {"decoupled": True},
            "dynamic_batching": batching | {"default_queue_policy": policy},
        }

    def execute(self, tasks: collections.abc.Sequence[Task]) -> None:
        if not self._is_started:  # not at the load, since a load that fails is never closed
            self._is_started = True
            self._thread.submit(self._run_engine)
        for task in tasks:
            try:
                self._engine.add(self._reader.read(cast(LoneTask, task)))
            except InferenceError as error:
                refuse(task, error)

    def close(self) -> None:
        self._engine.close()
        self._thread.shutdown()

    def _run_engine(self) -> None:
        try:
            self._engine.run()
        except BaseException:  # its requests would hang, so the worker must be replaced
            traceback.print_exc()
            os._exit(1)


def _load(
    folder: ModelFolder, settings: Settings, device: torch.device
) -> tuple[Pretrained, Decoder]:
    pretrained = load_pretrained(folder, transformers.AutoModelForCausalLM, settings, device)
    return pretrained, Decoder(pretrained.model, folder)


def _context(pretrained: Pretrained) -> int:
    rope: Any = getattr(pretrained.model.config.get_text_config(), "rope_parameters", None) or {}
    # Past this length, LongRoPE changes its frequencies for every sequence in the step.
    is_long = rope.get("rope_type") == "longrope"
    return int(rope["original_max_position_embeddings"] if is_long else pretrained.max_positions)


def _default_cache_bytes(device: torch.device) -> int:
    return _CPU_CACHE_BYTES if device.type == "cpu" else torch.cuda.mem_get_info(device)[0] // 2
