import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        states = pb_utils.get_input_tensor_by_name(request, "STATES").as_numpy()
        mask = pb_utils.get_input_tensor_by_name(request, "MASK").as_numpy()
        total = states.sum(axis=1, where=mask[..., None] > 0)
        embedding = total / np.linalg.norm(total, axis=1, keepdims=True)
        return pb_utils.InferenceResponse([pb_utils.Tensor("EMBEDDING", embedding)])
