import asyncio
import logging
import os

import pytest

from inferlane.server.pool.launch import output
from tests.support.server import PATIENCE


@pytest.mark.parametrize(
    ("writes", "lines"),
    [
        pytest.param([b"a\n\n  b\r\n"], ["a", "  b"], id="lines"),
        pytest.param([b"caf\xc3", b"\xa9\n"], ["café"], id="a character in two writes"),
        pytest.param([b"\xff %s\n"], ["\\xff %s"], id="not text"),
        pytest.param([b"10%\r", b"100%\r\n"], ["100%"], id="a progress bar"),
        pytest.param([b"last words"], ["last words"], id="no newline before the end"),
    ],
)
def test_what_a_worker_prints_is_logged_under_its_model(caplog, monkeypatch, writes, lines):
    monkeypatch.setattr(output, "_PARTIAL_LINE_SECONDS", PATIENCE)  # a stall must not split a line

    async def relay_writes():
        reading, writing = os.pipe()
        relay = output.OutputRelay(reading, "model")
        for data in writes:
            os.write(writing, data)
            for _ in range(2):
                await asyncio.sleep(0)
        os.close(writing)
        relay.close()

    with caplog.at_level(logging.INFO, "inferlane.model"):
        asyncio.run(relay_writes())
    assert [(r.model, r.getMessage()) for r in caplog.records] == [("model", x) for x in lines]
