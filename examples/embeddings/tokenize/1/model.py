from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import triton_python_backend_utils as pb_utils

FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class TritonPythonModel:
    def initialize(self, args):
        self.tokenizer = Tokenizer.from_file(str(Path(__file__).with_name("tokenizer.json")))
        self.tokenizer.enable_truncation(256)
        # Only requests of one shape can be stacked, so few different lengths make for big batches.
        self.tokenizer.enable_padding(pad_to_multiple_of=32)

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        texts = pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy()[:, 0]
        encodings = self.tokenizer.encode_batch([text.decode(errors="replace") for text in texts])
        return pb_utils.InferenceResponse(
            [
                pb_utils.Tensor(name, np.array([getattr(e, field) for e in encodings], np.int64))
                for name, field in FIELDS.items()
            ]
        )
