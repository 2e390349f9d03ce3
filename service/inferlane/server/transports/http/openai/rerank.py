"""The route `/v1/rerank`. Its answer has the fields of both Cohere's and Jina's."""

import functools
import uuid
from typing import Any

from aiohttp import web

from inferlane.core.request import RequestHeader, Servable
from inferlane.core.text_models import DOCUMENT, QUERY, RERANK, SCORE
from inferlane.server.transports.http.bodies import compressed
from inferlane.server.transports.http.content import Content
from inferlane.server.transports.http.gateway import Gateway
from inferlane.server.transports.http.openai import models, options, rows
from inferlane.server.transports.http.openai.errors import bad_option
from inferlane.server.transports.http.status import JSON, dumps

_MAX_QUERY_BYTES = 256 << 20  # in all, since the model reads the query once for each document


def _document(name: str, value: Any) -> tuple[bytes, dict[str, Any]]:
    """Its text, and what is returned of it. As with Cohere, other fields are not ranked."""
    if isinstance(value, str):
        return options.utf8(name, value), {"text": value}
    if not isinstance(value, dict):
        raise options.wrong_type(name, "a string, or an object with a text", value)
    if value.get("image") is not None:
        options.unsupported()(f"{name}.image", value["image"])
    return options.utf8(f"{name}.text", value.get("text")), value


_OPTIONS: options.Table = {
    **options.COMMON,
    "query": options.utf8,
    "documents": options.listed(_document, rows.MAX_TEXTS),
    "top_n": options.positive,
    "return_documents": options.typed(bool),
    "rank_fields": options.unsupported(["text"], []),
    "max_chunks_per_doc": options.unsupported(1),
    "max_tokens_per_doc": options.unsupported(),
    "return_embeddings": options.unsupported(False),
}


async def rerank(gateway: Gateway, http: web.BaseRequest, data: bytes) -> Content:
    given = await gateway.offloader.read(nbytes := len(data), _read, data)
    del data
    work = functools.partial(_rank, gateway, http, given)
    return await models.on_one_load(gateway, given["model"], RERANK, nbytes, work)


async def _rank(
    gateway: Gateway, http: web.BaseRequest, given: dict[str, Any], model: Servable
) -> Content:
    inputs = {QUERY: [given["query"]] * len(given["texts"]), DOCUMENT: given["texts"]}
    values, tokens = await rows.run(gateway, http, model, inputs, RequestHeader(outputs=(SCORE,)))
    scores = values[:, 0].tolist()
    best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: given.get("top_n")]
    results = b",".join(
        b'{"index":%d,"relevance_score":%r%b}' % (index, scores[index], given["documents"][index])
        for index in best
    )
    head = {
        "id": f"rerank-{uuid.uuid4().hex}",
        "model": model.spec.name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "meta": {"tokens": {"input_tokens": tokens}},
    }
    body = b'%b,"results":[%b]}' % (dumps(head)[:-1], results)
    return await compressed(http, body, {**JSON, **models.version_header(gateway, model)})


def _read(data: bytes) -> dict[str, Any]:
    """The answer's `documents` become JSON here, since large ones would block the event loop."""
    given = options.read_body(data, _OPTIONS, "query", "documents")
    texts, documents = zip(*given["documents"], strict=True)
    if len(given["query"]) * len(texts) > _MAX_QUERY_BYTES:
        problem = f"has more than {_MAX_QUERY_BYTES} bytes when it is repeated for each document"
        raise bad_option("query", problem)
    returns = given.get("return_documents", True)
    members = [b',"document":' + dumps(each) if returns else b"" for each in documents]
    return given | {"texts": texts, "documents": members}
