"""The floor: a grpc.aio handler that gives the small workload's answer and does nothing else."""

import asyncio
import gc
import os
import sys

import grpc
import numpy as np
import uvloop

from inferlane_protocol.inference_pb2 import ModelInferResponse

ANSWER = ModelInferResponse(
    outputs=[{"name": "Y", "datatype": "FP32", "shape": [16]}],
    raw_output_contents=[np.arange(1, 17, dtype=np.float32).tobytes()],
).SerializeToString()


async def infer(request: bytes, context: object) -> bytes:
    return ANSWER


async def main() -> None:
    server = grpc.aio.server()
    methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(infer)}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)]
    )
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    await server.start()
    gc.freeze()
    await asyncio.Event().wait()


if __name__ == "__main__":
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # as inferlane does
    uvloop.run(main())
