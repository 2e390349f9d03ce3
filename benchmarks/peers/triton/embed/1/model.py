"""The usual embedder for Triton's Python backend, with one padded forward pass for a batch."""

import json

import torch
from transformers import AutoModel, AutoTokenizer

import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        name = json.loads(args["model_config"])["parameters"]["model"]["string_value"]
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.encoder = AutoModel.from_pretrained(name, dtype=torch.float32)

    def execute(self, requests):
        texts, sizes = [], []
        for request in requests:
            rows = pb.get_input_tensor_by_name(request, "TEXT").as_numpy()
            texts += [row[0].decode() for row in rows]
            sizes.append(len(rows))
        inputs = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        with torch.inference_mode():
            mask = inputs["attention_mask"].unsqueeze(-1)
            means = (self.encoder(**inputs)[0] * mask).sum(dim=1) / mask.sum(dim=1)
            embeddings = means / means.norm(dim=1, keepdim=True)
        outputs = [pb.Tensor("EMBEDDING", rows.numpy()) for rows in embeddings.split(sizes)]
        return [pb.InferenceResponse([output]) for output in outputs]
