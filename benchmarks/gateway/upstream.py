"""An upstream for what nginx cannot play: paced streams, large uploads and a large batch of embeddings.

Run as `python -m benchmarks.gateway.upstream PORT`.
"""

import asyncio
import json
import random
import sys

import httptools
import uvloop

from benchmarks.load import ANSWER

CHUNKS, CHUNK_SECONDS = 200, 0.05
INPUTS, DIMENSIONS = 2048, 3072


def _event(delta: dict[str, str], finish_reason: str | None = None, after: str = "") -> bytes:
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
    chunk = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": ANSWER["model"]}
    text = f"data: {json.dumps({**chunk, 'choices': [choice]})}\n\n{after}".encode()
    return b"%x\r\n%b\r\n" % (len(text), text)


def _embeddings() -> bytes:
    """Nine digits a number, as OpenAI writes them."""
    numbers = [f"{random.gauss(0, 0.02):.9f}" for _ in range(INPUTS + DIMENSIONS)]
    rows = ",".join(
        f'{{"object":"embedding","index":{index},"embedding":[{",".join(numbers[index : index + DIMENSIONS])}]}}'
        for index in range(INPUTS)
    )
    return f'{{"object":"list","data":[{rows}],"model":"e","usage":{{"prompt_tokens":9,"total_tokens":9}}}}'.encode()


_FIRST = _event({"role": "assistant", "content": "word "})
_MIDDLE = _event({"content": "word "})
_LAST = _event({}, "stop", "data: [DONE]\n\n") + b"0\r\n\r\n"


class _Connection(asyncio.Protocol):
    def __init__(self, embeddings: bytes) -> None:
        self._parser, self._embeddings = httptools.HttpRequestParser(self), embeddings
        self._url, self._wants_stream = b"", False

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._url, self._wants_stream = url, False

    def on_body(self, body: bytes) -> None:
        self._wants_stream |= b'"stream": true' in body[:64]

    def on_message_complete(self) -> None:
        head = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\n%b\r\n\r\n"
        if self._wants_stream:
            self._transport.write(head % (b"text/event-stream", b"transfer-encoding: chunked") + _FIRST)
            asyncio.get_running_loop().call_later(random.random() * CHUNK_SECONDS, self._send_chunk, 2)
            return
        body = self._embeddings if self._url.endswith(b"/embeddings") else json.dumps(ANSWER).encode()
        self._transport.writelines([head % (b"application/json", b"content-length: %d" % len(body)), body])

    def _send_chunk(self, number: int) -> None:
        if not self._transport.is_closing():
            self._transport.write(_LAST if number == CHUNKS else _MIDDLE)
            if number < CHUNKS:
                asyncio.get_running_loop().call_later(CHUNK_SECONDS, self._send_chunk, number + 1)


async def _serve(port: int) -> None:
    embeddings, loop = _embeddings(), asyncio.get_running_loop()
    server = await loop.create_server(lambda: _Connection(embeddings), "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
