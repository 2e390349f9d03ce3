"""The server that accepts several calls at once loses none, and stops as gRPC's own does."""

import asyncio

import grpc
import pytest

from inferlane.server.transports.grpc import accepting

LONGER_THAN_ANY_TEST = 3600


async def started(handle):
    server = accepting.new_server([], [])
    methods = {"Echo": grpc.unary_unary_rpc_method_handler(handle)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    channel = grpc.aio.insecure_channel(f"127.0.0.1:{port}")
    await channel.channel_ready()
    return server, channel, channel.unary_unary("/test/Echo")


def test_it_is_used_with_the_grpcio_that_development_pins():
    assert accepting.IS_POSSIBLE, "try this release of grpcio, and add it to `_RELEASES`"


def test_a_rush_with_cancelled_calls_in_it_is_answered():
    async def echo(message, context):
        return message

    async def main():
        server, channel, call = await started(echo)
        calls = [call(b"%d" % n) for n in range(600)]
        for each in calls[::3]:
            await asyncio.sleep(0)
            each.cancel()
        answers = [await each for n, each in enumerate(calls) if n % 3]
        await channel.close()
        await server.stop(LONGER_THAN_ANY_TEST)
        return answers

    assert asyncio.run(main()) == [b"%d" % n for n in range(600) if n % 3]


@pytest.mark.parametrize("stop_after", [1, 5, 17, 100])
def test_a_stop_in_a_rush_answers_each_call_that_began_and_waits_for_no_other(stop_after, caplog):
    began = set()

    async def main():
        enough = asyncio.Event()

        async def echo(message, context):
            began.add(message)
            if len(began) == stop_after:
                enough.set()
            return message

        server, channel, call = await started(echo)
        calls = [call(b"%d" % n) for n in range(300)]
        await enough.wait()
        await server.stop(LONGER_THAN_ANY_TEST)
        results = await asyncio.gather(*calls, return_exceptions=True)
        await channel.close()
        return results

    assert {result for result in asyncio.run(main()) if isinstance(result, bytes)} == began
    assert not caplog.records
