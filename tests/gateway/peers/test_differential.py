"""Whatever works without the gateway works through it: each seeded case is run both ways, and compared."""

import gzip
import json
import random
import socket
import socketserver
import threading
import time
from dataclasses import dataclass

import h11
import pytest

from tests.support.gateway import Gateway, chat_request
from tests.support.provider import chat_reply, event

NUM_CASES = 300
ALLOWED_PAGE = "https://app.test"
OF_ONE_HOP = set(
    b"host connection upgrade http2-settings expect transfer-encoding content-length accept-encoding".split()
)
REPLAYED = (b"content-type", b"access-control-allow-origin")


@dataclass
class Case:
    """A request and the upstream's behaviour, both drawn from the seed."""

    seed: int

    def __post_init__(self):
        pick = random.Random(self.seed).choice
        self.kind = pick(["chat", "chat", "stream", "upload", "download", "head", "delete"])
        self.is_http_1_0 = pick([False] * 4 + [True])
        self.is_chunked = not self.is_http_1_0 and pick([False, False, True])
        self.extra = pick(
            [
                [],
                [("Origin", ALLOWED_PAGE)],
                [("Origin", "https://other.test")],
                [("Connection", "Upgrade, HTTP2-Settings"), ("Upgrade", "h2c"), ("HTTP2-Settings", "AAEA")],
                [("Expect", "100-continue")],
                [("Accept-Language", "de"), ("Accept-Language", "fr"), ("X-Title", b"Caf\xe9 \xe4\xb8\xad")],
                [("Cookie", "a=" + "b" * 20_000)],
            ]
        )
        self.query = pick(["", "?api-version=1&a=%20%2F+", "?flag"])
        self.text = f"{self.seed} " + pick(["Hi", 'é 中 \u2028 "\\', "word " * 60_000])
        self.upload_bytes = pick([0, 10, 2_500_000])
        self.status = pick([200] * 7 + [201, 307, 400, 404, 429, 500, 503] + [204] * (self.kind == "delete"))
        self.framing = pick(["length", "chunks", "close"])
        self.is_gzipped = pick([False, False, True])
        self.prelude = pick([b"", b"", b"HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n"]) * (
            not self.is_http_1_0
        )
        self.blank_lines = pick([0, 0, 2]) * (self.kind == "chat")
        self.breaks = self.kind in ("stream", "download") and self.framing != "close" and pick([0, 0, 1])
        self.breaks = self.breaks and self.status == 200 and not self.is_gzipped

    def request(self):
        """The method, the target and the body."""
        if self.kind in ("chat", "stream"):
            body = json.dumps(
                chat_request(self.text, stream=self.kind == "stream"), ensure_ascii=False
            ).encode()
            return "POST", "/v1/chat/completions" + self.query, body
        method = {"upload": "PUT", "download": "GET", "head": "HEAD", "delete": "DELETE"}[self.kind]
        body = random.Random(self.seed).randbytes(self.upload_bytes * (method == "PUT"))
        return method, "/v1/files/a%2Fb" + self.query, body

    def reply(self):
        """The content type and the pieces of the body."""
        if self.status != 200:
            return "application/json", [b'{"error": {"message": "no"}}'] * (self.status != 204)
        if self.kind == "chat":
            return "application/json", [b"\n"] * self.blank_lines + [
                json.dumps(chat_reply(self.text)).encode()
            ]
        if self.kind != "stream":
            return "application/octet-stream", [random.Random(self.seed).randbytes(300_000), b"end"]
        deltas = [({"role": "assistant", "content": self.text}, None), ({}, "stop")]
        chunks = [
            {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}
            | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}
            for delta, reason in deltas
        ]
        return "text/event-stream", [b": busy\n\n", *map(event, chunks), event("[DONE]")]


class Upstream(socketserver.BaseRequestHandler):
    """Reads requests with h11, and writes each case's reply as raw bytes."""

    def handle(self):
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while message := read_message(self.request, h11.Connection(h11.SERVER, 1 << 20)):
            head, body, _ = message
            headers = dict(head.headers)
            allowed = [f"access-control-allow-origin: {ALLOWED_PAGE}"] * (
                headers.get(b"origin") == ALLOWED_PAGE.encode()
            )
            if head.target == b"/v1/models":  # the gateway asks what server this is
                self.request.sendall(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
                continue
            if head.method == b"OPTIONS":
                self.request.sendall("\r\n".join(["HTTP/1.1 204 No Content", *allowed, "\r\n"]).encode())
                continue
            end_to_end = [header for header in head.headers if header[0] not in OF_ONE_HOP]
            self.server.seen.append((head.method, head.target, end_to_end, body))
            if not self.answer(Case(int(headers[b"x-request-id"])), head.http_version == b"1.0", allowed):
                return

    def answer(self, case, is_http_1_0, allowed):
        content_type, pieces = case.reply()
        lines = [f"HTTP/1.1 {case.status} Any", f"content-type: {content_type}", "x-a: 1", "x-a: 2", *allowed]
        lines += ["location: /elsewhere", "retry-after: 3"] * (case.status != 200)
        if case.is_gzipped and pieces:
            lines, pieces = [*lines, "content-encoding: gzip"], [gzip.compress(b"".join(pieces), 1)]
        framing = "length" if is_http_1_0 and case.framing == "chunks" else case.framing
        if not pieces:
            framing = "none"
        elif framing == "length":
            lines.append(f"content-length: {sum(map(len, pieces))}")
        elif framing == "chunks":
            lines.append("transfer-encoding: chunked")
        else:
            lines.append("connection: close")
        pieces = pieces[:-1] if case.breaks else pieces
        if framing == "chunks":
            pieces = [b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces] + [b"0\r\n\r\n"] * (
                not case.breaks
            )
        self.request.sendall(case.prelude + "\r\n".join([*lines, "\r\n"]).encode())
        for piece in pieces * (case.kind != "head"):
            self.request.sendall(piece)
            time.sleep(0.001)
        return not (case.breaks or framing == "close" or is_http_1_0)


def read_message(connection, reader):
    """The head, the body and whether it came whole; or None if the peer closed first."""
    head, body = None, bytearray()
    try:
        while not isinstance(got := reader.next_event(), h11.EndOfMessage | h11.ConnectionClosed):
            if got is h11.NEED_DATA:
                reader.receive_data(connection.recv(1 << 16))
            elif isinstance(got, h11.Request | h11.Response):
                head = got
            elif isinstance(got, h11.Data):
                body += got.data
    except (h11.RemoteProtocolError, ConnectionResetError):
        return head and (head, bytes(body), False)
    return head and (head, bytes(body), True)


def run(case, port):
    """What the client sees: the status, the headers, the decoded body and whether that came whole."""
    method, target, body = case.request()
    headers = [("Host", "x"), ("X-Request-Id", str(case.seed)), ("Accept-Encoding", "gzip"), *case.extra]
    if method in ("POST", "PUT"):
        headers.append(
            ("Transfer-Encoding", "chunked") if case.is_chunked else ("Content-Length", str(len(body)))
        )
    client = h11.Connection(h11.CLIENT)
    sent = client.send(h11.Request(method=method, target=target, headers=headers))
    if case.is_http_1_0:
        sent = sent.replace(b"HTTP/1.1", b"HTTP/1.0", 1)
    for start in range(0, len(body), 70_000):
        sent += client.send(h11.Data(body[start : start + 70_000]))
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        connection.sendall(sent + client.send(h11.EndOfMessage()))
        head, body, is_whole = read_message(connection, client)
    if (b"content-encoding", b"gzip") in head.headers and body:
        body = gzip.decompress(body)
    unseen = {*OF_ONE_HOP, b"content-encoding", b"cache-status", b"age"}
    is_hit = b"; hit" in dict(head.headers).get(b"cache-status", b"")
    headers = sorted(header for header in head.headers if header[0] not in unseen)
    return is_hit, head.status_code, headers, body if is_whole or not case.is_http_1_0 else None, is_whole


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Upstream) as upstream:
        upstream.seen, upstream.daemon_threads = [], True
        threading.Thread(target=upstream.serve_forever, daemon=True).start()
        port = upstream.server_address[1]
        with Gateway(tmp_path_factory.mktemp("both"), "--upstream", f"http://127.0.0.1:{port}") as gateway:
            yield upstream.seen, port, int(gateway.url.rpartition(":")[2])
            assert "Traceback" not in gateway.log
        upstream.shutdown()


@pytest.mark.parametrize("seed", range(NUM_CASES))
def test_the_client_and_the_upstream_see_what_they_would_without_the_gateway(both, seed):
    seen, direct_port, gateway_port = both
    case = Case(seed)
    seen.clear()
    direct, through = run(case, direct_port), run(case, gateway_port)
    assert through == direct, vars(case)
    assert seen == [seen[0]] * 2

    is_hit, status, headers, *body = run(case, gateway_port)
    assert is_hit == (case.kind in ("chat", "stream") and case.status == 200 and not case.breaks)
    assert (status, *body) == (direct[1], *direct[3:])
    assert headers == [header for header in direct[2] if header[0] in REPLAYED or not is_hit]
