"""LitServe scripts, as their users write them. Each takes its port from the environment."""

import textwrap

_HEAD = """\
import asyncio, os, time
from pathlib import Path
from typing import Optional

import litserve as ls
import numpy as np
from fastapi import Depends, Header, HTTPException, Response
from pydantic import BaseModel

HERE = Path(__file__).parent

"""


def script(classes, server="ls.LitServer(Api(), accelerator='cpu')"):
    run = "host='127.0.0.1', port=os.environ.get('PORT', 8000), generate_client_file=False"
    main = f'\n\nif __name__ == "__main__":\n    {server}.run({run}, num_api_servers=1)\n'
    return _HEAD + textwrap.dedent(classes) + (main if server else "")


def add_script(repository, name, text, config=None, file="server.py"):
    folder = repository.path / name / "1"
    folder.mkdir(parents=True)
    (folder / file).write_text(text)
    if config:
        (folder.parent / "config.pbtxt").write_text(config)
    return folder


STYLES = """
class Plain(ls.LitAPI):
    def setup(self, device):
        self.given = device

    def decode_request(self, request, context):
        context["tag"] = request.get("tag")
        if request["input"] < 0:
            raise HTTPException(418, {"why": "negative"})
        return request["input"]

    def predict(self, x):
        return x ** 2

    def encode_response(self, output, context):
        return {"output": output, "tag": context["tag"], "device": [self.given, self.device]}


class Batched(ls.LitAPI):
    def decode_request(self, request):
        return np.asarray(request["input"], float)

    def predict(self, x):
        return x.sum(axis=1)

    def encode_response(self, output):
        return {"sum": float(output)}


class Streaming(ls.LitAPI):
    def decode_request(self, request):
        return request["count"]

    def predict(self, count):
        yield from range(count)

    def encode_response(self, outputs):
        for output in outputs:
            yield {"n": output}


class BatchedStreaming(ls.LitAPI):
    def decode_request(self, request):
        return request["word"]

    def predict(self, words):
        for index in range(3):
            yield [word[index] for word in words]

    def encode_response(self, outputs):
        for letters in outputs:
            yield [letter.upper() for letter in letters]


class Async(ls.LitAPI):
    async def decode_request(self, request):
        return request["input"]

    async def predict(self, x):
        await asyncio.sleep(0)
        return x + 1

    def encode_response(self, output):
        return {"output": output}


class Question(BaseModel):
    text: str
    scores: list[float]
    limit: int = 2


class Verdict(BaseModel):
    length: int
    best: list[float]


class Typed(ls.LitAPI):
    def decode_request(self, request: Question):
        return request

    def predict(self, question):
        return len(question.text), sorted(question.scores, reverse=True)[: question.limit]

    def encode_response(self, output) -> Verdict:
        return {"length": output[0], "best": output[1], "secret": 1}


class Upload(ls.LitAPI):
    def decode_request(self, request):
        return request["file"].file.read(), request["note"]

    def predict(self, x):
        return x[0][::-1] + x[1].encode()

    def encode_response(self, output):
        return Response(output, 201, {"x-size": str(len(output))}, media_type="image/png")


def apis():
    return [
        Plain(),
        Batched(api_path="/batched", max_batch_size=4, batch_timeout=0.01),
        Streaming(api_path="/streaming", stream=True),
        BatchedStreaming(api_path="/both", stream=True, max_batch_size=4, batch_timeout=0.01),
        Async(api_path="/async", enable_async=True),
        Typed(api_path="/typed"),
        Upload(api_path="/v1/upload"),
    ]
"""
ALL_STYLES = script(STYLES, "ls.LitServer(apis(), accelerator='cpu', model_metadata={'v': 1})")
