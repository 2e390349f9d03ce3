"""The client's streams and sessions, on a real server."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from inferlane_client import (
    AsyncRemoteModel,
    Cancelled,
    DeadlineExceeded,
    InvalidRequest,
    ModelError,
    RemoteError,
    RemoteModel,
    Unsupported,
)
from tests.clients import models
from tests.support.gates import unique, wait_for_line

build = models.add_stream_models
only_grpc = pytest.mark.parametrize("scheme", ["grpc"])
only_http = pytest.mark.parametrize("scheme", ["http"])

ROWS = np.int16([[1, 2], [3, 4], [5, 6]])


def test_a_stream_gives_each_response_in_the_kind_of_its_input(connect):
    assert_array_equal(np.concatenate(list(connect("rows").stream(ROWS))), ROWS, strict=True)
    tensor = torch.from_numpy(ROWS)
    torch.testing.assert_close(torch.cat(list(connect("rows").stream(tensor))), tensor)
    words = ["ça", "va", "x" * 300_000]
    assert list(connect("spell").stream(" ".join(words))) == words
    assert list(connect("spell").stream("")) == []


def test_a_model_that_does_not_stream_gives_one_response(connect):
    assert [y.tolist() for y in connect("add_one").stream([1, 2])] == [[2, 3]]


def test_a_stream_raises_after_what_came_before_the_error(connect):
    stream = connect("rows").stream([[1], [-1]])
    assert next(stream).item() == 1
    with pytest.raises(ModelError, match="a row is negative"):
        next(stream)
    with pytest.raises(ModelError, match=r"^a row is negative$"):
        next(connect("rows").stream([[-1]]))


def test_a_refused_stream_has_a_code_only_over_http(scheme, connect):
    with pytest.raises(RemoteError, match=r"missing required input.*'X'") as caught:
        next(connect("rows").stream())
    assert caught.type is {"grpc": RemoteError, "http": InvalidRequest}[scheme]


def test_calling_a_streaming_model_is_refused(connect):
    with pytest.raises(Unsupported, match="decoupled"):
        connect("rows")(ROWS)


def test_leaving_a_stream_cancels_it(server, connect):
    model, broken, closed = connect("rows"), unique("broken"), unique("closed")
    for _ in model.options(parameters={"hold": broken}).stream(ROWS):
        break
    wait_for_line(server, f"cancelled {broken}.")
    with model.options(parameters={"hold": closed}).stream(ROWS) as stream:
        next(stream)
    wait_for_line(server, f"cancelled {closed}.")
    assert list(stream) == []


def test_a_deadline_covers_the_whole_stream(connect):
    with pytest.raises(DeadlineExceeded):
        list(connect("rows").options(timeout=0.3, parameters={"hold": "late"}).stream(ROWS))


@only_http
def test_what_http_cannot_carry_is_refused(connect):
    with pytest.raises(Unsupported, match="output 'Y' does not follow"):
        next(connect("vague_rows").stream(ROWS))
    with pytest.raises(Unsupported, match="only UTF-8"):
        next(connect("spell").stream(b"\xff"))
    with pytest.raises(Unsupported, match="needs a grpc://"):
        connect("rows").session()


@only_grpc
def test_a_session_interleaves_requests_and_outlives_a_failed_one(connect):
    with connect("rows").session() as session:
        failing = session.send([[-1]])
        with pytest.raises(ModelError, match="negative") as caught:
            next(session)
        assert caught.value.request_id == failing

        first, second = session.send([[1], [2]]), session.submit({"X": torch.from_numpy(ROWS[:1])})
        session.finish()
        received = {first: [], second: []}
        for outputs in session:
            received[outputs.request_id].append(([y.tolist() for y in outputs], outputs.final))
        assert received == {
            first: [([[[1]]], False), ([[[2]]], False), ([], True)],
            second: [([[[1, 2]]], False), ([], True)],
        }
        with pytest.raises(InvalidRequest, match="finished"):
            session.send(ROWS)


@only_grpc
def test_one_thread_sends_while_another_reads(connect):
    def send_all():
        for number in range(300):
            session.send(number)
        session.finish()

    with ThreadPoolExecutor(1) as threads, connect("add_one").session() as session:
        sending = threads.submit(send_all)
        assert [y.item() for (y,) in session] == list(range(1, 301))
        sending.result()


@only_grpc
def test_leaving_a_session_cancels_its_requests(server, connect):
    name = unique("session")
    with connect("rows").session() as session:
        session.submit({"X": [[1]]}, {"hold": name})
        next(session)
    wait_for_line(server, f"cancelled {name}.")
    with pytest.raises(Cancelled):
        next(session)


def test_a_sender_that_the_server_holds_back_wakes_at_the_deadline(server):
    def flood():
        for _ in range(200):
            session.send(np.ones(1 << 18, np.float32))

    with RemoteModel(f"grpc://{server.address}/add_one") as model:
        session = model.options(timeout=1).session()
        with pytest.raises(DeadlineExceeded):
            flood()


def test_asyncio_streams(server, url):
    async def main():
        async with AsyncRemoteModel(f"{url}/rows") as model:
            assert [y.tolist() async for y in model.stream(ROWS)] == ROWS[:, None].tolist()
            with pytest.raises(ModelError, match="negative"):
                [y async for y in model.stream([[1], [-1]])]
            with pytest.raises(RemoteError, match="missing required input"):
                await anext(model.stream())
            with pytest.raises(DeadlineExceeded):
                [y async for y in model.options(timeout=0.2, parameters={"hold": "x"}).stream(1)]

            broken, closed = unique("broken"), unique("closed")
            async for _ in model.options(parameters={"hold": broken}).stream(ROWS):
                break
            async with model.options(parameters={"hold": closed}).stream(ROWS) as stream:
                await anext(stream)
            for name in (broken, closed):
                await asyncio.to_thread(wait_for_line, server, f"cancelled {name}.")

    asyncio.run(main())


@only_grpc
def test_asyncio_sessions(server, url):
    async def main():
        async with AsyncRemoteModel(f"{url}/add_one") as model, model.session() as session:
            ids = await asyncio.gather(*map(session.send, range(50)))
            await session.finish()
            received = {outputs.request_id: outputs["Y"].item() async for outputs in session}
            assert received == dict(zip(ids, range(1, 51), strict=True))

        name = unique("session")
        async with AsyncRemoteModel(f"{url}/rows") as model:
            async with model.session() as session:
                await session.submit({"X": [[1]]}, {"hold": name})
                await anext(session)
                reader = asyncio.ensure_future(anext(session))
            await asyncio.to_thread(wait_for_line, server, f"cancelled {name}.")
            with pytest.raises(Cancelled):
                await reader

            async with model.options(timeout=0.1).session() as session:
                with pytest.raises(DeadlineExceeded):
                    await anext(session)
                with pytest.raises(DeadlineExceeded):
                    await session.send(ROWS)

    asyncio.run(main())
