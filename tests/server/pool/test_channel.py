import asyncio
import socket

import pytest

from inferlane.ipc.framing import Decoder, encode
from inferlane.ipc.messages import Cancel, Done, Log, Release
from inferlane.server.pool.channel import Channel
from tests.support.server import PATIENCE


@pytest.fixture
def connect():
    """Runs a coroutine function on a channel, the socket of its peer and what it has handled."""

    def run(scenario):
        async def main():
            near, far = socket.socketpair()
            far.setblocking(False)
            handled = []
            channel = Channel(near, handled.append, lambda: handled.append("end"))
            with far:
                await scenario(channel, far, handled)
            channel.close()

        asyncio.run(main())

    return run


def receive(sock):
    return asyncio.get_running_loop().sock_recv(sock, 1 << 16)


def test_the_messages_of_one_turn_leave_as_one_frame(connect):
    async def scenario(channel, far, handled):
        messages = [Cancel(n) for n in range(10)]
        for message in messages:
            channel.send(message)
        assert await receive(far) == encode(messages)

    connect(scenario)


def test_a_full_socket_neither_blocks_nor_reorders(connect):
    async def scenario(channel, far, handled):
        messages = [Log("model", n, "x" * 300_000) for n in range(8)]
        for message in messages:
            channel.send(message)
            await asyncio.sleep(0)
        decoder, received = Decoder(), []
        while len(received) < len(messages):
            received += decoder.feed(await receive(far))
        assert received == messages

    connect(scenario)


def test_a_failed_write_does_not_lose_what_the_peer_sent_before_it_died(connect):
    async def scenario(channel, far, handled):
        channel.send(Cancel(1))
        far.send(encode([Done(1)]) + encode([Done(2)])[:-1])
        far.close()
        await asyncio.sleep(0)
        channel.drain()
        assert handled == [Done(1), "end"]

    connect(scenario)


@pytest.mark.parametrize("later", [[], [Cancel(2)]])
def test_a_posted_message_leaves_with_the_next_or_else_alone(later):
    async def exchange(near, far):
        channel = Channel(near, print, print)
        for token in (1, 2):
            channel.post(Release(token))
            channel.flush()
            with pytest.raises(BlockingIOError):
                far.recv(1)
            for message in later:
                channel.send(message)
            async with asyncio.timeout(PATIENCE):
                data = await asyncio.get_running_loop().sock_recv(far, 1000)
            assert Decoder().feed(data) == [Release(token), *later]
        channel.close()

    near, far = socket.socketpair()
    with near, far:
        far.setblocking(False)
        asyncio.run(exchange(near, far))
