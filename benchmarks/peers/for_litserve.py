"""The model `add` on LitServe, with ZeroMQ between its processes and no access log."""

import sys
from typing import Any

import litserve
import numpy as np


class Add(litserve.LitAPI):
    def predict(self, request: dict[str, Any]) -> dict[str, Any]:
        return {"Y": (np.array(request["X"], np.float32) + 1).tolist()}


if __name__ == "__main__":
    server = litserve.LitServer(Add(), accelerator="cpu", fast_queue=True)
    server.run("127.0.0.1", sys.argv[2], log_level="error", generate_client_file=False)
