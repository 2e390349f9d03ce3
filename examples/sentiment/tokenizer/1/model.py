"""Turns texts into token ids, padded to the longest text of their own request."""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import BertWordPieceTokenizer

import triton_python_backend_utils as pb_utils

CHECKPOINT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MAX_TOKENS = 512


class TritonPythonModel:
    def initialize(self, args):
        self.tokenizer = BertWordPieceTokenizer(hf_hub_download(CHECKPOINT, "vocab.txt"))
        self.tokenizer.enable_padding()
        self.tokenizer.enable_truncation(MAX_TOKENS)

    def execute(self, requests):
        return [self.tokenize(request) for request in requests]

    def tokenize(self, request):
        rows = pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy()
        try:
            texts = [text.decode() for [text] in rows]
        except UnicodeDecodeError:
            # Raising would fail every request in the batch.
            error = pb_utils.TritonError("TEXT must be UTF-8", pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=error)
        encodings = self.tokenizer.encode_batch(texts)
        ids = np.array([encoding.ids for encoding in encodings], np.int64)
        mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor("INPUT_IDS", ids), pb_utils.Tensor("ATTENTION_MASK", mask)]
        )
