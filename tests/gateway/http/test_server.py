"""The HTTP server, with an application that echoes what it is given."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager
from functools import partial
from itertools import pairwise

import h11
import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from rehit.gateway.http.connection import Connection
from rehit.gateway.http.routes import Route
from rehit.gateway.http.server import Limits, Server, serving
from rehit.pipeline.exchange import Reply, UpstreamError

HELD = 200  # longer bodies are streamed to the handler, except at /large


def echo(request, body):
    seen = [
        request.method,
        request.path,
        request.query_string,
        dict(request.headers).get(b"x-id", b"").decode("latin-1"),
    ]
    return json.dumps([*seen, body.hex()]).encode()


class Pieces:
    def __init__(self, body, breaks=False):
        self.body, self.breaks = body, breaks

    async def __aiter__(self):
        for piece in (self.body[:5], b"", self.body[5:]):
            await asyncio.sleep(0)
            yield piece
        if self.breaks:
            raise UpstreamError("cut")

    async def aclose(self):
        pass


async def later(request):
    body = echo(request, b"".join([piece async for piece in request.rest]) if request.rest else request.body)
    return Reply(200, [], Pieces(body, "cut" in request.path) if "stream" in request.path else body)


def handler(request):
    if request.path == "/fail":
        raise ValueError("a secret")
    if request.path == "/refuse":
        return Reply(413, [], b"no")
    if request.path == "/large":
        return Reply(200, [], b"%d" % len(request.body))
    if request.path == "/now" and request.rest is None:
        return Reply(200, [], echo(request, request.body))
    return partial(later, request)


def app(head):
    return Route(handler, 10**8 if head.path == "/large" else HELD)


class Wire(asyncio.Transport):
    """A transport whose reads the test cuts exactly where it wants."""

    def __init__(self):
        self.written, self.is_closed, self.is_paused = b"", False, False

    def write(self, data):
        assert not self.is_closed
        self.written += data

    def close(self):
        self.is_closed = True

    write_eof = abort = close

    def is_closing(self):
        return self.is_closed

    def pause_reading(self):
        self.is_paused = True

    def resume_reading(self):
        self.is_paused = False


async def through(data, cuts=(), pauses=0):
    wire, connection = Wire(), Connection(Server(app, Limits()))
    connection.connection_made(wire)
    edges = sorted({0, len(data), *(cut % len(data) for cut in cuts)})
    for number, (start, end) in enumerate(pairwise(edges)):
        connection.data_received(data[start:end])
        if pauses >> number % 16 & 1:
            await asyncio.sleep(0)
    for _ in range(60):
        await asyncio.sleep(0)
    return wire


def replies_in(written):
    """Each reply's status and body, as read by h11, which shares no code with the server."""
    found = []
    while written:
        client = h11.Connection(h11.CLIENT)
        client.send(h11.Request(method="GET", target="/", headers=[("host", "x")]))
        client.receive_data(written)
        body = b""
        while not isinstance(event := client.next_event(), h11.EndOfMessage):
            assert event is not h11.NEED_DATA
            if isinstance(event, h11.Response):
                status = event.status_code
            body += getattr(event, "data", b"")
        found.append((status, body))
        written = client.trailing_data[0]
    return found


AWKWARD = st.sampled_from([b"\r\n", b"\r\n\r\n", b"0\r\n\r\n", b"GET / HTTP/1.1\r\n", b"a" * 150])


@st.composite
def requests(draw):
    """A request's bytes, and the echo that it must get."""
    method, path = (
        draw(st.sampled_from(["POST", "PUT"])),
        draw(st.sampled_from(["/now", "/later", "/stream"])),
    )
    query, name = draw(st.sampled_from(["", "a=1"])), draw(st.sampled_from(["1", "2"]))
    pieces = draw(st.lists(AWKWARD | st.binary(min_size=1, max_size=9), max_size=4))
    body = wire = b"".join(pieces)
    lines = [f"X-Id: {name}", f"Content-Length: {len(body)}"]
    if draw(st.booleans()):
        lines[1], extension = "Transfer-Encoding: Chunked", draw(st.sampled_from([b"", b";a=b"]))
        wire = b"".join(b"%x%b\r\n%b\r\n" % (len(piece), extension, piece) for piece in pieces)
        wire += b"0\r\n" + draw(st.sampled_from([b"", b"x-id: trailer\r\n"])) + b"\r\n"
    lines += draw(
        st.sampled_from([[], [], ["Expect: 100-continue"], ["Connection: Upgrade", "Upgrade: h2c"]])
    )
    head = "\r\n".join([f"{method} {path}{'?' * bool(query)}{query} HTTP/1.1", *draw(st.permutations(lines))])
    sent = draw(st.sampled_from([b"", b"", b"\r\n"])) + head.encode() + b"\r\n\r\n" + wire
    return sent, (200, json.dumps([method, path, query, name, body.hex()]).encode())


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(requests(), min_size=1, max_size=5), st.lists(st.integers(0, 2000)), st.integers(0, 65535))
def test_pipelined_requests_are_answered_in_order_however_they_are_split(pairs, cuts, pauses):
    wire = asyncio.run(through(b"".join(sent for sent, _ in pairs), cuts, pauses))
    assert replies_in(wire.written) == [expected for _, expected in pairs]
    assert not wire.is_closed and not wire.is_paused


@settings(max_examples=6, deadline=None, derandomize=True)
@given(requests())
def test_a_repeated_request_may_be_split_at_any_byte(pair):
    async def check(sent, expected):
        for cuts in (range(len(sent)), *([cut] for cut in range(len(sent)))):
            assert replies_in((await through(sent, cuts)).written) == [expected] * 2

    asyncio.run(check(pair[0] * 2, pair[1]))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    requests(), st.integers(0, 999), st.binary(max_size=3), st.integers(0, 3), st.lists(st.integers(0, 999))
)
def test_damaged_requests_raise_nothing_and_get_no_500(pair, place, inserted, num_removed, cuts):
    sent, place = pair[0], place % len(pair[0])
    wire = asyncio.run(through(sent + sent[:place] + inserted + sent[place + num_removed :], cuts, 65535))
    assert b"HTTP/1.1 500" not in wire.written


async def test_a_head_that_differs_only_in_its_length_gets_its_own_body_and_any_other_its_own_headers():
    sent = [(b"1", b"1", b"a"), (b"1", b"12", b"b" * 12), (b"2", b"0", b""), (b"2", b"003", b"ccc")]
    for form in (b"x-id: %(id)b\r\ncontent-length: %(n)b", b"content-length: %(n)b\r\nx-id: %(id)b"):
        heads = [b"POST /now HTTP/1.1\r\n" + form % {b"id": i, b"n": n} + b"\r\n\r\n" + b for i, n, b in sent]
        echoed = [json.loads(body)[3:] for _, body in replies_in((await through(b"".join(heads))).written)]
        assert echoed == [[name.decode(), body.hex()] for name, _, body in sent]


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"POST /now HTTP/1.1\r\ncontent-length: 1\r\ncontent-length: 2\r\n\r\nab", 400),
        (b"POST /now HTTP/1.1\r\ncontent-length: 1\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n", 400),
        (b"POST /now HTTP/1.1\r\ncontent-length: -1\r\n\r\n", 400),
        (b"POST /now HTTP/1.1\r\ncontent-length : 1\r\n\r\na", 400),
        (b"POST /now HTTP/1.1\r\ntransfer-encoding: gzip, chunked\r\n\r\n", 400),
        (b"POST /now HTTP/1.0\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n", 400),
        (b"POST /now HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\nzz\r\n", 400),
        (b"POST /now HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\nx: " + b"a" * 70_000, 431),
        (b"GET /now HTTP/1.1\r\nx: " + b"a" * 70_000, 431),
        (b"GET /" + b"a" * 70_000 + b" HTTP/1.1\r\n\r\n", 431),
        (b"GET /now HTTP/1.1\nhost: x\n\n", 400),
        (b"GET /now HTTP/1.1\r\nx: a\rb\r\n\r\n", 400),
        (b"\x16\x03\x01\x02\x00", 400),
        (b"CONNECT example.test:443 HTTP/1.1\r\n\r\n", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505),
    ],
    ids=lambda value: repr(value)[:60],
)
async def test_what_cannot_be_framed_is_refused_at_once_and_ends_the_connection(sent, status):
    wire = await through(sent)
    assert ([code for code, _ in replies_in(wire.written)], wire.is_closed) == ([status], True)


async def test_an_absolute_url_gives_only_its_path():
    ((_, body),) = replies_in((await through(b"GET http://other.test/now?a#b HTTP/1.1\r\n\r\n")).written)
    assert json.loads(body)[1:3] == ["/now", "a"]


async def test_a_failing_handler_gives_500_and_the_connection_goes_on(caplog):
    wire = await through(b"GET /fail HTTP/1.1\r\n\r\nGET /now HTTP/1.1\r\n\r\n")
    assert [status for status, _ in replies_in(wire.written)] == [500, 200]
    assert b"secret" not in wire.written and "a secret" in caplog.text


@pytest.mark.parametrize("path", [b"/now", b"/stream"])
async def test_head_gets_no_body(path):
    assert (await through(b"HEAD %b HTTP/1.1\r\n\r\n" % path)).written == b"HTTP/1.1 200 OK\r\n\r\n"


@asynccontextmanager
async def running(**limits):
    """Yields a function that opens a connection and sends its argument."""
    listener, writers = socket.create_server(("127.0.0.1", 0)), []

    async def connect(sent):
        reader, writer = await asyncio.open_connection(*address)
        writers.append(writer)
        writer.write(sent)
        return reader, writer

    address = listener.getsockname()
    async with asyncio.timeout(60), serving(app, listener, Limits(check_seconds=0.02, **limits)):
        yield connect
        for writer in writers:
            writer.transport.abort()


async def test_http_1_0_gets_a_stream_without_chunks_and_a_reset_if_it_breaks():
    async with running() as connect:
        reader, _ = await connect(b"GET /stream HTTP/1.0\r\n\r\n")
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
        assert b"chunked" not in head and json.loads(body)[1] == "/stream"
        reader, _ = await connect(b"GET /stream-cut HTTP/1.0\r\n\r\n")
        with pytest.raises(ConnectionResetError):
            await reader.read()
        reader, _ = await connect(
            b"GET /now HTTP/1.0\r\nconnection: keep-alive\r\n\r\nGET /now HTTP/1.0\r\n\r\n"
        )
        assert (await reader.read()).count(b"200 OK") == 2


async def test_a_body_is_asked_for_only_if_it_is_wanted():
    async with running() as connect:
        head = b"POST %b HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: %d\r\n\r\n"
        for path, length, status in (
            (b"/now", 9, b"100"),
            (b"/later", 999, b"100"),
            (b"/refuse", 999, b"413"),
        ):
            reader, _ = await connect(head % (path, length))
            assert (await reader.readline()).split()[1] == status


async def test_a_client_that_sends_its_whole_body_first_still_reads_the_refusal():
    async with running() as connect:
        reader, writer = await connect(b"POST /refuse HTTP/1.1\r\ncontent-length: 20000000\r\n\r\n")
        writer.write(bytes(20_000_000))
        await writer.drain()
        assert replies_in(await reader.read()) == [(413, b"no")]


@pytest.mark.parametrize(
    ("sent", "statuses"),
    [
        (b"", []),
        (b"GET /now HTTP/1.1\r\n\r\n", [200]),
        (b"GET /now HTTP/1.1\r\nx", [408]),
        (b"POST /now HTTP/1.1\r\ncontent-length: 9\r\n\r\nhalf", [408]),
        (b"POST /later HTTP/1.1\r\ncontent-length: 999\r\n\r\nhalf", []),
    ],
)
@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_idle_and_half_sent_requests_are_timed_out(sent, statuses, run):
    async def until_closed():
        async with running(idle_seconds=0.1, request_seconds=0.1) as connect:
            reader, _ = await connect(sent)
            return await reader.read()

    assert [status for status, _ in replies_in(run(until_closed()))] == statuses


async def test_a_head_that_trickles_in_is_timed_out_too():
    async with running(request_seconds=0.1) as connect:
        reader, writer = await connect(b"GET /now HTTP/1.1\r\nx: ")
        reply = asyncio.create_task(reader.readline())
        while not reply.done():
            writer.write(b"a")
            await asyncio.sleep(0.01)
        assert b"408" in reply.result()


async def test_over_the_memory_cap_stalled_uploads_are_refused_and_the_others_all_finish():
    head = b"POST /large HTTP/1.1\r\nconnection: close\r\ncontent-length: 3000000\r\n\r\n"
    async with running(half_sent_bytes=1_000_000) as connect:
        stalled, _ = await connect(head + bytes(2_000_000))
        readers = [(await connect(head + bytes(3_000_000)))[0] for _ in range(8)]
        assert [replies_in(await reader.read()) for reader in readers] == [[(200, b"3000000")]] * 8
        assert replies_in(await stalled.read())[0][0] == 408


async def test_a_client_that_never_reads_is_not_answered_without_end_and_is_dropped():
    async with running(unread_reply_seconds=0.1) as connect:
        request = b"POST /now HTTP/1.1\r\ncontent-length: 200\r\n\r\n" + bytes(200)
        _, writer = await connect(b"")
        writer.transport.pause_reading()
        with pytest.raises(ConnectionError):
            while True:
                writer.write(request * 1000)
                await writer.drain()


async def test_a_client_that_stops_sending_after_its_request_still_gets_the_reply():
    wire, connection = Wire(), Connection(Server(app, Limits()))
    connection.connection_made(wire)
    connection.data_received(b"GET /now HTTP/1.1\r\nhost: a\r\n\r\n")
    assert not connection.eof_received()  # which tells the loop to close the transport
    assert wire.written.startswith(b"HTTP/1.1 200")
