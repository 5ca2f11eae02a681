"""The upstream client, against servers that write raw bytes."""

import asyncio
import datetime
import gzip
import logging
import ssl
from contextlib import asynccontextmanager

import pytest
import uvloop

from rehit.core.counters import Counters
from rehit.core.entry import Scope
from rehit.pipeline.exchange import Call, Request, UnreachableError, UpstreamError, whole_body
from rehit.protocols.registry import find_api
from rehit.upstreams.client import pool
from rehit.upstreams.http import HttpUpstream

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"
CHAT = "/v1/chat/completions"
LOOPS = [asyncio.run, uvloop.run]  # each has its own TLS


@asynccontextmanager
async def listening(serve, **options):
    async def closing(reader, writer):
        try:
            await serve(reader, writer)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            writer.close()

    server = await asyncio.start_server(closing, "127.0.0.1", 0, **options)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()


@asynccontextmanager
async def upstream_of(serve, **options):
    async with listening(serve) as port:
        upstream = HttpUpstream(f"http://127.0.0.1:{port}", **options)
        yield upstream
        await upstream.aclose()


def replying(*pieces):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        for piece in pieces:
            writer.write(piece)
            await asyncio.sleep(0)

    return serve


def call(method="POST", path="/v1/files", body=b""):
    return Call(Request(method, path, "", [], body), Scope(), began_at=1.0)


def chat_call():
    body, api = b'{"model": "m", "messages": [{"role": "user", "content": "A"}]}', find_api("POST", CHAT)
    return Call(Request("POST", CHAT, "", [], body), Scope(), api, api.parse(body, {}, (), CHAT), 1.0)


async def body_of(upstream, sent=None):
    return await whole_body(await upstream.send(sent or call()))


@pytest.mark.parametrize(
    "reply",
    [
        OK,
        b"HTTP/1.0 200 OK\r\n\r\nok",
        b"HTTP/1.1 200 OK\ncontent-length: 2\n\nok",
        b"HTTP/1.1 200\r\ntransfer-encoding: chunked\r\n\r\n1 \r\no\r\n1;a=b\r\nk\r\n0\r\nx-sum: 1\r\n\r\n",
        b"HTTP/1.1 103 Early Hints\r\nlink: a\r\n\r\nHTTP/1.1 100 Continue\r\n\r\n" + OK,
        b"HTTP/1.1 200 OK\r\ncontent-encoding: GZIP\r\n\r\n" + gzip.compress(b"o") + gzip.compress(b"k"),
        OK + b"stray bytes",
    ],
    ids=["length", "1.0", "bare LF", "chunks", "interim", "gzip", "stray"],
)
@pytest.mark.parametrize("piece", [1, 1000])
async def test_every_framing_gives_the_same_body(reply, piece):
    async with upstream_of(replying(*(reply[at : at + piece] for at in range(0, len(reply), piece)))) as up:
        answer = await up.send(call())
        assert (answer.status, answer.headers, await whole_body(answer)) == (200, [], b"ok")


@pytest.mark.parametrize(
    "head",
    [b"content-length: 99\r\n\r\nlast words", b"transfer-encoding: chunked\r\n\r\na\r\nlast words\r\n"],
)
async def test_bytes_that_came_before_a_break_are_delivered_and_then_it_is_raised(head):
    async with upstream_of(replying(b"HTTP/1.1 200 OK\r\n" + head)) as upstream:
        chunks = aiter((await upstream.send(call())).body)
        assert await anext(chunks) == b"last words"
        with pytest.raises(UpstreamError, match="broke off"):
            await anext(chunks)


@pytest.mark.parametrize(
    "reply",
    [
        b"SSH-2.0-OpenSSH\r\n",
        b"HTTP/1.1 200 OK\r\nx: " + b"a" * 3_000_000,
        b"HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\n\r\n" + gzip.compress(b"a" * 99)[:-9],
        b"HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\n\r\nnot gzip",
    ],
    ids=["other protocol", "endless header", "cut gzip", "no gzip"],
)
async def test_a_damaged_reply_is_an_error(reply):
    async with upstream_of(replying(reply)) as upstream:
        with pytest.raises(UpstreamError):
            await body_of(upstream)


async def test_a_highly_compressed_reply_comes_in_bounded_pieces():
    reply = b"HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\n\r\n" + gzip.compress(bytes(1 << 22))
    async with upstream_of(replying(reply)) as upstream:
        sizes = [len(chunk) async for chunk in (await upstream.send(call())).body]
    assert (sum(sizes), max(sizes)) == (1 << 22, 1 << 18)


@pytest.mark.parametrize("sent", [call("GET"), call("PUT"), call("DELETE"), call("POST"), chat_call()])
async def test_a_request_whose_new_connection_drops_is_not_sent_again(sent):
    received = []

    async def hang_up(reader, writer):
        received.append(await reader.readuntil(b"\r\n\r\n"))

    async with upstream_of(hang_up) as upstream:
        with pytest.raises(UpstreamError, match="without a reply"):
            await upstream.send(sent)
    assert len(received) == 1


@pytest.mark.parametrize(("sent", "is_repeated"), [(chat_call(), True), (call("GET"), True), (call(), False)])
async def test_an_idle_connection_closed_as_a_request_leaves_fails_no_repeatable_call(sent, is_repeated):
    connections = []

    async def close_at_the_second_request(reader, writer):
        connections.append(writer)
        await reader.read(9999)
        writer.write(OK)
        await reader.read(9999)

    async with upstream_of(close_at_the_second_request) as upstream:
        await body_of(upstream)
        (outcome,) = await asyncio.gather(body_of(upstream, sent), return_exceptions=True)
    assert (outcome == b"ok", len(connections)) == (is_repeated, 1 + is_repeated)


async def test_a_call_with_effects_takes_no_connection_that_may_be_closing(monkeypatch):
    connections = []

    async def serve(reader, writer):
        connections.append(writer)
        while await reader.read(9999):
            writer.write(OK)

    async with upstream_of(serve) as upstream:
        await body_of(upstream)
        await body_of(upstream)
        assert len(connections) == 1
        now = pool.monotonic()
        monkeypatch.setattr(pool, "monotonic", lambda: now + 4.9)
        await body_of(upstream)
        assert len(connections) == 2


async def test_a_refusal_that_comes_during_a_long_upload_is_returned():
    async def refuse_early(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n")
        await done.wait()

    done = asyncio.Event()
    async with upstream_of(refuse_early) as upstream:
        assert (await upstream.send(call(body=bytes(30_000_000)))).status == 413
        done.set()


async def test_failures_are_all_counted_and_logged_at_a_bounded_rate(caplog):
    counters = Counters()
    failing = replying(b"HTTP/1.1 502 Bad\r\nconnection: close\r\ncontent-length: 0\r\n\r\n")
    async with upstream_of(failing, counters=counters) as upstream:
        for _ in range(10):
            await upstream.send(call())
    for _ in range(3):
        with pytest.raises(UnreachableError, match="cannot be reached"):
            await upstream.send(call())
    async with upstream_of(lambda reader, _: reader.read(), counters=counters, read_seconds=0.02) as silent:
        with pytest.raises(UpstreamError, match="silent"):
            await silent.send(call())
    counted = {"502": 10, "unreachable": 3, "timeout": 1}
    assert counters.values == {f"upstream_failures|status={status}": n for status, n in counted.items()}
    assert [record.levelno for record in caplog.records if record.name == "rehit"] == [logging.WARNING] * 3


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """A server's context for the names model.test and localhost, whose certificate the client trusts."""
    x509 = pytest.importorskip("cryptography.x509")
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=model.test"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(
        x509.SubjectAlternativeName([x509.DNSName("model.test"), x509.DNSName("localhost")]), False
    )
    pem, path = serialization.Encoding.PEM, tmp_path / "server.pem"
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + secret)
    monkeypatch.setenv("SSL_CERT_FILE", str(path))
    pool._tls.cache_clear()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(path)
    yield context
    pool._tls.cache_clear()


async def test_a_certificate_for_another_name_is_refused(tls):
    async with listening(replying(OK), ssl=tls) as port:
        with pytest.raises(UnreachableError, match="certificate"):
            await HttpUpstream(f"https://127.0.0.1:{port}").send(call())


@pytest.mark.parametrize("run", LOOPS)
def test_long_bodies_go_both_ways_over_one_tls_connection(tls, run):
    body, connections = bytes(range(256)) * 20_000, []

    async def echo(reader, writer):
        connections.append(writer)
        while await reader.readuntil(b"\r\n\r\n"):
            received = await reader.readexactly(len(body))
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), received))

    async def twice():
        async with listening(echo, ssl=tls) as port:
            upstream = HttpUpstream(f"https://localhost:{port}")
            echoes = [await body_of(upstream, call("GET", body=body)) for _ in range(2)]
            await upstream.aclose()
            return echoes

    assert (run(twice()) == [body, body], len(connections)) == (True, 1)


@pytest.mark.parametrize("run", LOOPS)
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_environments_proxy_is_used(tls, monkeypatch, scheme, run):
    heads = []

    async def proxy(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        if scheme == "https":
            writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            await writer.start_tls(tls)
            heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(OK)

    async def ask():
        async with listening(proxy) as port:
            monkeypatch.setenv(f"{scheme}_proxy", f"http://me:p%40ss@127.0.0.1:{port}")
            upstream = HttpUpstream(f"{scheme}://model.test")
            assert await body_of(upstream) == b"ok"
            await upstream.aclose()

    run(ask())
    first = b"CONNECT model.test:443 " if scheme == "https" else b"POST http://model.test/v1/files "
    assert heads[0].startswith(first) and b"proxy-authorization: Basic bWU6cEBzcw==" in heads[0]
    assert all(b"proxy-authorization" not in head for head in heads[1:])
