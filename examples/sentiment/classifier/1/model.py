"""Pads every request in the batch to one length, and runs DistilBERT once for all of them."""

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification

import triton_python_backend_utils as pb_utils

CHECKPOINT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def gather(requests, name):
    return [pb_utils.get_input_tensor_by_name(request, name).as_numpy() for request in requests]


class TritonPythonModel:
    def initialize(self, args):
        on_gpu = args["model_instance_kind"] == "GPU"
        self.device = f"cuda:{args['model_instance_device_id']}" if on_gpu else "cpu"
        self.model = AutoModelForSequenceClassification.from_pretrained(CHECKPOINT).to(self.device)

    def execute(self, requests):
        ids, masks = gather(requests, "INPUT_IDS"), gather(requests, "ATTENTION_MASK")
        pb_utils.Logger.log_verbose(f"one pass for token counts {[a.shape[1] for a in ids]}")
        with torch.inference_mode():
            logits = self.model(self.stack(ids), attention_mask=self.stack(masks)).logits
        parts = logits.cpu().split([len(array) for array in ids])
        return [
            pb_utils.InferenceResponse([pb_utils.Tensor("LOGITS", part.numpy())]) for part in parts
        ]

    def stack(self, arrays):
        """Zero is both the padding token and the mask that hides it."""
        width = max(array.shape[1] for array in arrays)
        padded = [np.pad(array, [(0, 0), (0, width - array.shape[1])]) for array in arrays]
        return torch.from_numpy(np.concatenate(padded)).to(self.device)
