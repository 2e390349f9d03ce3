from pathlib import Path

import numpy as np
import torch

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        text = Path(__file__).with_name("labels.txt").read_text(encoding="utf-8")
        self.labels = np.array(text.splitlines(), object)

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        logits = torch.from_dlpack(pb_utils.get_input_tensor_by_name(request, "LOGITS"))
        scores, classes = logits.softmax(-1).topk(5)
        labels = pb_utils.Tensor("LABELS", self.labels[classes.cpu().numpy()])
        return pb_utils.InferenceResponse([labels, pb_utils.Tensor.from_dlpack("SCORES", scores)])
