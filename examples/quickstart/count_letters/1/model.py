"""A plain model: one response for each request."""

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            texts = pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy()
            counts = [sum(map(str.isalpha, text.decode(errors="replace"))) for text in texts]
            letters = pb_utils.Tensor("LETTERS", np.array(counts, np.int32))
            responses.append(pb_utils.InferenceResponse([letters]))
        return responses
