"""Turns logits into the likelier label and its probability."""

import numpy as np

import triton_python_backend_utils as pb_utils

LABELS = np.array([b"NEGATIVE", b"POSITIVE"], object)


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            logits = pb_utils.get_input_tensor_by_name(request, "LOGITS").as_numpy()
            odds = np.exp(logits - logits.max(axis=1, keepdims=True))
            label = pb_utils.Tensor("LABEL", LABELS[logits.argmax(axis=1, keepdims=True)])
            score = pb_utils.Tensor("SCORE", 1 / odds.sum(axis=1, keepdims=True))
            responses.append(pb_utils.InferenceResponse([label, score]))
        return responses
