"""Streams the likeliest continuation of a prompt, one token to a response."""

import numpy as np
import torch
from tokenizers.decoders import DecodeStream
from transformers import AutoModelForCausalLM, AutoTokenizer

import triton_python_backend_utils as pb_utils

CHECKPOINT = "distilbert/distilgpt2"
DEFAULT_MAX_TOKENS = 50


class TritonPythonModel:
    def initialize(self, args):
        on_gpu = args["model_instance_kind"] == "GPU"
        self.device = f"cuda:{args['model_instance_device_id']}" if on_gpu else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
        self.model = AutoModelForCausalLM.from_pretrained(CHECKPOINT).to(self.device)

    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            sender.send(self.stream(request, sender), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def stream(self, request, sender):
        """Send the tokens. Returns an error response, or None if there is nothing more to say."""
        [text] = pb_utils.get_input_tensor_by_name(request, "PROMPT").as_numpy()
        prompt = self.tokenizer.encode(text.decode(errors="replace"))
        prompt = prompt or [self.tokenizer.bos_token_id]
        context = self.model.config.n_positions
        if len(prompt) >= context:
            message = f"PROMPT must have fewer than {context} tokens, got {len(prompt)}"
            error = pb_utils.TritonError(message, pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=error)
        wanted = pb_utils.get_input_tensor_by_name(request, "MAX_TOKENS")
        limit = DEFAULT_MAX_TOKENS if wanted is None else wanted.as_numpy().item()

        decoder = DecodeStream()
        for sent, token in enumerate(self.generate(prompt, min(limit, context - len(prompt)))):
            if sender.is_cancelled():
                pb_utils.Logger.log_info(f"the client left after {sent} tokens")
                break
            piece = decoder.step(self.tokenizer.backend_tokenizer, token) or ""
            tensors = [
                pb_utils.Tensor("TOKEN", np.array([token], np.int64)),
                pb_utils.Tensor("TEXT", np.array([piece.encode()], object)),
            ]
            sender.send(pb_utils.InferenceResponse(tensors))
        return None

    @torch.inference_mode()
    def generate(self, prompt, limit):
        unseen, cache = prompt, None
        for _ in range(limit):
            step = self.model(torch.tensor([unseen], device=self.device), past_key_values=cache)
            token = step.logits[0, -1].argmax().item()
            if token == self.tokenizer.eos_token_id:
                return
            yield token
            unseen, cache = [token], step.past_key_values
