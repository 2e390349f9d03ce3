"""Prints the continuation of a prompt as it arrives."""

import argparse
import asyncio
import contextlib

import numpy as np
import tritonclient.grpc.aio as triton


async def main(arguments):
    prompt = triton.InferInput("PROMPT", [1], "BYTES")
    prompt.set_data_from_numpy(np.array([arguments.prompt.encode()], object))
    limit = triton.InferInput("MAX_TOKENS", [1], "INT32")
    limit.set_data_from_numpy(np.array([arguments.max_tokens], np.int32))

    async def requests():
        yield {"model_name": "distilgpt2", "inputs": [prompt, limit]}

    print(arguments.prompt, end="", flush=True)
    async with triton.InferenceServerClient(arguments.address) as client:
        async for result, error in client.stream_infer(requests()):
            if error:
                raise error
            print(result.as_numpy("TEXT")[0].decode(), end="", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt")
parser.add_argument("--max-tokens", type=int, default=50)
parser.add_argument("--address", default="localhost:8001")
with contextlib.suppress(KeyboardInterrupt):
    asyncio.run(main(parser.parse_args()))
print()
