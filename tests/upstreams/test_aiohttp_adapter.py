import asyncio
from types import SimpleNamespace

import aiohttp
import pytest

from rehit.pipeline.exchange import Request, UpstreamError
from rehit.upstreams.aiohttp_adapter import take_unread
from rehit.upstreams.http import HttpUpstream


async def test_bytes_that_came_before_a_break_are_taken_once():
    content = aiohttp.StreamReader(SimpleNamespace(), 1000, loop=asyncio.get_running_loop())
    content.feed_data(b"last words")
    content.set_exception(aiohttp.ClientPayloadError())
    assert [take_unread(content), take_unread(content)] == [b"last words", b""]


def test_a_reader_without_the_buffer_gives_nothing():
    assert take_unread(SimpleNamespace()) == b""


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE", "POST"])
async def test_a_request_whose_connection_drops_is_not_sent_again(method):
    received = []

    async def hang_up(reader, writer):
        received.append(await reader.readuntil(b"\r\n\r\n"))
        writer.close()

    async with await asyncio.start_server(hang_up, "127.0.0.1", 0) as server:
        upstream = HttpUpstream(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        with pytest.raises(UpstreamError, match="broke off"):
            await upstream.send(SimpleNamespace(request=Request(method, "/v1/files/a", "", [], b"")))
        await upstream.aclose()
    assert len(received) == 1
