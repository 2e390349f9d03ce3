"""The usual language model for Triton's Python backend, with one `generate` for each request."""

import json

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import triton_python_backend_utils as pb


class ResponseStreamer(TextStreamer):
    def __init__(self, tokenizer, sender):
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.sender = sender

    def on_finalized_text(self, text, stream_end=False):
        output = pb.Tensor("text_output", np.array([text.encode()], object))
        flags = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL if stream_end else 0
        self.sender.send(pb.InferenceResponse([output]), flags=flags)


class TritonPythonModel:
    def initialize(self, args):
        name = json.loads(args["model_config"])["parameters"]["model"]["string_value"]
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")

    def execute(self, requests):
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy().item() for tensor in request.inputs()}
            sampling = json.loads(inputs["sampling_parameters"])
            self.model.generate(
                **self.tokenizer(inputs["text_input"].decode(), return_tensors="pt"),
                do_sample=False,
                min_new_tokens=sampling["min_tokens"],
                max_new_tokens=sampling["max_tokens"],
                streamer=ResponseStreamer(self.tokenizer, request.get_response_sender()),
            )
