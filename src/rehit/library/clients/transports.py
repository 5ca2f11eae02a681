"""A transport for httpx and httpx2 that answers the cached routes from the pipeline."""

import functools
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from typing import Any, Self

from rehit.library.clients.connections import Connections
from rehit.library.clients.httpx_adapter import library_of, socket_path_of, transport_of, with_transport
from rehit.library.clients.owners import is_signed
from rehit.library.clients.upstreams import HttpRequest
from rehit.library.clients.wrapping import Answer, Relay, Wrapping, is_cached
from rehit.pipeline.exchange import Headers


def cached_http_client(http_client: Any, wrapping: Wrapping, *, closes_original: bool = True) -> Any:
    """An HTTP client with the same settings, whose transport is the cache."""
    http = library_of(http_client)
    if isinstance(transport := transport_of(http_client, http.URL(wrapping.base_url)), CachingTransport):
        # Unwrap a client that is wrapped already, or the inner call would wait for the outer one.
        http_client = transport.connections.http_client
    connections = Connections(http_client, closes_original)
    return with_transport(http_client, CachingTransport(wrapping, connections, http))


@dataclass(eq=False)
class CachingTransport:
    """Sends a sync or async client's cacheable requests through the pipeline.

    It has no base class, because it serves two libraries.
    """

    wrapping: Wrapping
    connections: Connections
    http: Any

    def handle_request(self, request: Any) -> Any:
        sender = _Sender(self.http, self.connections.transport_for(request.url), request)
        if is_cached(request.method, url := str(request.url)):
            asked = HttpRequest(request.method, url, _headers(request), request.read())
            if answer := self.wrapping.answer(asked, sender):
                return self._response(answer)
        return sender.transport.handle_request(_without_controls(request))

    async def handle_async_request(self, request: Any) -> Any:
        sender = _Sender(self.http, self.connections.transport_for(request.url), request)
        if is_cached(request.method, url := str(request.url)):
            asked = HttpRequest(request.method, url, _headers(request), await request.aread())
            if answer := await self.wrapping.aanswer(asked, sender):
                return self._response(answer)
        return await sender.transport.handle_async_request(_without_controls(request))

    def close(self, *_: object) -> None:
        self.connections.close()

    async def aclose(self, *_: object) -> None:
        await self.connections.aclose()

    def __enter__(self) -> Self:
        return self

    async def __aenter__(self) -> Self:
        return self

    __exit__, __aexit__ = close, aclose

    def _response(self, answer: Answer) -> Any:
        if isinstance(body := answer.body, bytes):
            stream = self.http.ByteStream(body)
        else:
            stream = _stream_class(self.http)(body.chunks, body.submit, body.upstream, body.store)
        return self.http.Response(answer.status, headers=answer.headers, stream=stream)


@dataclass
class _Sender:
    http: Any
    transport: Any
    original: Any

    @property
    def wait_seconds(self) -> float | None:
        timeouts = self.original.extensions.get("timeout", {})
        return None if timeouts.get("read") is None else timeouts["read"] + (timeouts.get("connect") or 0)

    @property
    def socket_path(self) -> str:
        return socket_path_of(self.transport)

    @contextmanager
    def send(self, request: HttpRequest) -> Iterator[tuple[int, Headers, Iterator[bytes]]]:
        with closing(self.transport.handle_request(self._built(request))) as response:
            yield response.status_code, response.headers.raw, response.iter_bytes()

    @asynccontextmanager
    async def asend(self, request: HttpRequest) -> AsyncIterator[tuple[int, Headers, AsyncIterator[bytes]]]:
        async with aclosing(await self.transport.handle_async_request(self._built(request))) as response:
            yield response.status_code, response.headers.raw, response.aiter_bytes()

    def timed_out(self, message: str) -> Any:
        return self.http.ReadTimeout(message)

    def broke_off(self, message: str) -> Any:
        return self.http.RemoteProtocolError(message)

    def _built(self, request: HttpRequest) -> Any:
        method, url, headers, body = request
        return self.http.Request(
            method, url, headers=headers, content=body, extensions=self.original.extensions
        )


@functools.cache
def _stream_class(http: Any) -> type:
    """Each library accepts only streams of its own classes."""
    return type("Relay", (Relay, http.SyncByteStream, http.AsyncByteStream), {})


def _headers(request: Any) -> Headers:
    return [(name.lower(), value) for name, value in request.headers.raw]


def _without_controls(request: Any) -> Any:
    if not is_signed(_headers(request)):  # a signature covers them
        for name in [name for name in request.headers if name.startswith("rehit-")]:
            del request.headers[name]
    return request
