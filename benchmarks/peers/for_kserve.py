"""The model `add` on KServe's Python server, with its logs off."""

import logging
import sys
from typing import Any

import grpc
import kserve
import uvicorn


class Add(kserve.Model):
    async def predict(self, payload: Any, headers: Any = None) -> Any:
        y = payload.inputs[0].as_numpy() + 1
        output = kserve.InferOutput("Y", list(y.shape), "FP32")
        output.set_data_from_numpy(y, binary_data=payload.from_grpc)
        return kserve.InferResponse("0", self.name, [output])


def keep_to_loopback() -> None:
    """It has no setting for its address."""
    server, configure = grpc.aio._server.Server, uvicorn.Config.__init__
    listen = server.add_insecure_port
    server.add_insecure_port = lambda self, to: listen(self, to.replace("[::]", "127.0.0.1"))
    uvicorn.Config.__init__ = lambda *a, **options: configure(*a, **options | {"host": "127.0.0.1"})


if __name__ == "__main__":
    keep_to_loopback()
    model = Add("add")
    model.ready = True
    ports = {"grpc_port": int(sys.argv[1]), "http_port": int(sys.argv[2])}
    model_server = kserve.ModelServer(**ports, enable_latency_logging=False, event_loop="uvloop")
    logging.disable(logging.INFO)
    model_server.start([model])
