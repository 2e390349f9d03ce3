"""Short ways to call a hosted model."""

import json

import httpx
import numpy as np

from tests.support.clients import infer
from tests.support.server import PATIENCE


def http(address):
    return httpx.Client(base_url=f"http://{address}", timeout=PATIENCE, trust_env=False)


def whole(document):
    return {"request": np.array([json.dumps(document).encode()], object)}


def parsed(outputs):
    return json.loads(outputs["response"][0])


def ask(client, model, document, **options):
    return parsed(infer(client, model, whole(document), **options))


def lists(outputs):
    return {name: array.tolist() for name, array in outputs.items()}
