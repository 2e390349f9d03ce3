"""Prints the sentiment of each text."""

import argparse

import numpy as np
import tritonclient.grpc as triton

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("texts", nargs="+")
parser.add_argument("--address", default="localhost:8001")
arguments = parser.parse_args()

tensor = triton.InferInput("TEXT", [len(arguments.texts), 1], "BYTES")
tensor.set_data_from_numpy(np.array([[text.encode()] for text in arguments.texts], object))
with triton.InferenceServerClient(arguments.address) as client:
    result = client.infer("sentiment", [tensor])

labels, scores = result.as_numpy("LABEL"), result.as_numpy("SCORE")
for text, [label], [score] in zip(arguments.texts, labels, scores, strict=True):
    print(f"{label.decode()} {score:.3f} {text}")
