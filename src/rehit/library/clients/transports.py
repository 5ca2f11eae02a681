"""httpx2 transports that answer the cached routes from the pipeline and leave all others alone."""

import asyncio
import concurrent.futures
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import httpx2

from rehit.library.clients.connections import Connections
from rehit.library.clients.pipeline_thread import PipelineThread, Submit
from rehit.library.clients.upstreams import (
    CLIENT_FAILED,
    AsyncUpstream,
    ClientUpstream,
    SyncUpstream,
    would_stall_a_pump,
)
from rehit.library.section import refreshing_since, write_through
from rehit.pipeline.exchange import Chunks, Headers, Reply, Request, UpstreamError
from rehit.protocols.registry import find_api
from rehit.stores.tiered.store import TieredStore
from rehit.upstreams.services import service_root


class Wrapping(NamedTuple):
    """The settings of one wrapped client, which turn its HTTP requests into the pipeline's."""

    pipeline: PipelineThread
    connections: Connections
    base_url: httpx2.URL
    service: str | None
    controls: Headers  # for requests that do not set their own

    def exchange(self, request: httpx2.Request, kind: type[ClientUpstream]) -> tuple[Request, ClientUpstream]:
        url = request.url
        path, _, query = url.raw_path.decode().partition("?")
        is_home = (url.scheme, url.netloc) == (self.base_url.scheme, self.base_url.netloc)
        prefix = _service_prefix(path, self.base_url.raw_path.decode().partition("?")[0] if is_home else "")
        service = service_root(f"{url.scheme}://{url.netloc.decode()}{prefix}")
        if self.service and str(url).startswith(str(self.base_url)):
            service = self.service
        headers = [(name.lower(), value) for name, value in request.headers.raw]
        given = {name for name, _ in headers} - {b"rehit-tags"}
        headers += [header for header in self.controls if header[0] not in given]
        asked = Request(request.method, path[len(prefix) :], query, headers, request.content)
        upstream = kind(self.connections.transport_for(url), request, service, prefix)
        return asked.refreshing() if refreshing_since.get() >= 0 else asked, upstream


def _service_prefix(path: str, base_path: str) -> str:
    """The part of the path that a gateway would have in its --upstream."""
    for marker in ("/v1/", "/openai/deployments/"):
        if marker in path:
            return path[: path.rindex(marker)]
    return base_path.rstrip("/") if path.startswith(base_path) else ""


def _is_cached_route(request: httpx2.Request) -> bool:
    if find_api(request.method, request.url.path) is not None:
        return True
    for name in [name for name in request.headers if name.startswith("rehit-")]:
        del request.headers[name]
    return False


def _wait_seconds(request: httpx2.Request) -> float | None:
    """How long to wait for an identical call in flight: as long as this request's own timeouts."""
    timeouts = request.extensions.get("timeout", {})
    return None if timeouts.get("read") is None else timeouts["read"] + (timeouts.get("connect") or 0)


def _leader_failed(reply: Reply, upstream: ClientUpstream) -> bool:
    """Whether the reply reports that another caller's transport failed. Raises if this caller's did."""
    failed = (
        reply.status in (502, 504) and isinstance(reply.body, bytes) and CLIENT_FAILED.encode() in reply.body
    )
    if failed and upstream.error is not None:
        raise upstream.error
    return failed


@contextmanager
def _as_transport_errors(upstream: ClientUpstream) -> Iterator[None]:
    try:
        yield
    except UpstreamError as error:
        raise upstream.error or httpx2.RemoteProtocolError(str(error)) from None
    except concurrent.futures.CancelledError:
        raise httpx2.ReadError("The cache was closed during the call.") from None


async def _result(future: "concurrent.futures.Future[Any]") -> Any:
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) is not None and not task.cancelling():
            raise concurrent.futures.CancelledError from None  # by the cache, not by the caller
        raise


@dataclass
class _Relay(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """A reply that is still arriving on the pipeline's loop."""

    chunks: Chunks
    submit: Submit
    upstream: ClientUpstream
    store: TieredStore

    def __post_init__(self) -> None:
        self._iterator = aiter(self.chunks)

    async def _next(self) -> bytes | None:
        chunk, upstream = await anext(self._iterator, None), self.upstream
        # Save before the final event: an SDK stops reading there, and the program may exit.
        if chunk and upstream.is_drained and upstream.api is not None and upstream.api.is_ending(chunk):
            await asyncio.to_thread(write_through, self.store)
        return chunk

    def __iter__(self) -> Iterator[bytes]:
        with _as_transport_errors(self.upstream):
            while (chunk := self.submit(self._next()).result()) is not None:
                yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _as_transport_errors(self.upstream):
            while (chunk := await _result(self.submit(self._next()))) is not None:
                yield chunk

    def close(self) -> None:
        self.submit(self.chunks.aclose())

    async def aclose(self) -> None:
        self.close()


def _response(reply: Reply, submit: Submit, upstream: ClientUpstream, store: TieredStore) -> httpx2.Response:
    if isinstance(reply.body, bytes):
        headers = [*reply.headers, (b"content-length", b"%d" % len(reply.body))]
        return httpx2.Response(reply.status, headers=headers, stream=httpx2.ByteStream(reply.body))
    return httpx2.Response(
        reply.status, headers=reply.headers, stream=_Relay(reply.body, submit, upstream, store)
    )


@dataclass(eq=False)
class CachingTransport(httpx2.BaseTransport):
    """Sends a sync client's cacheable requests through the pipeline."""

    wrapping: Wrapping

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        wrapping = self.wrapping
        if not _is_cached_route(request):
            return wrapping.connections.transport_for(request.url).handle_request(request)  # type: ignore[no-any-return]
        request.read()
        if not would_stall_a_pump():
            return self._answer(request)
        # This call blocks its event loop, so joining an identical async call on that loop would deadlock.
        # Look only in the store, and on a miss make a separate call.
        stored = self._answer(request, (b"cache-control", b"only-if-cached"))
        return stored if stored.is_success else self._answer(request, (b"cache-control", b"no-cache"))

    def _answer(self, request: httpx2.Request, *controls: tuple[bytes, bytes]) -> httpx2.Response:
        wrapping = self.wrapping
        for _ in range(2):
            asked, upstream = wrapping.exchange(request, SyncUpstream)
            asked.headers += controls
            future, submit = wrapping.pipeline.handle(asked, upstream)
            try:
                with _as_transport_errors(upstream):
                    try:
                        reply = future.result(_wait_seconds(request))
                    except TimeoutError:
                        if not upstream.was_used:
                            raise httpx2.ReadTimeout("An identical call has not answered in time.") from None
                        reply = future.result()
            finally:
                future.cancel()
            if not _leader_failed(reply, upstream):
                break
        if upstream.was_used and isinstance(reply.body, bytes):
            write_through(wrapping.pipeline.store)
        return _response(reply, submit, upstream, wrapping.pipeline.store)

    def close(self) -> None:
        self.wrapping.connections.close()


@dataclass(eq=False)
class AsyncCachingTransport(httpx2.AsyncBaseTransport):
    """Sends an async client's cacheable requests through the pipeline."""

    wrapping: Wrapping

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        wrapping = self.wrapping
        if not _is_cached_route(request):
            return await wrapping.connections.transport_for(request.url).handle_async_request(request)  # type: ignore[no-any-return]
        await request.aread()
        for _ in range(2):
            asked, upstream = wrapping.exchange(request, AsyncUpstream)
            future, submit = wrapping.pipeline.handle(asked, upstream)
            waiting = asyncio.wrap_future(future)
            try:
                await asyncio.wait([waiting], timeout=_wait_seconds(request))
                if not waiting.done() and not upstream.was_used:
                    raise httpx2.ReadTimeout("An identical call has not answered in time.")
                await asyncio.wait([waiting])
                with _as_transport_errors(upstream):
                    reply = future.result()
            finally:
                waiting.cancel()
            if not _leader_failed(reply, upstream):
                break
        if upstream.was_used and isinstance(reply.body, bytes):
            await asyncio.to_thread(write_through, wrapping.pipeline.store)
        return _response(reply, submit, upstream, wrapping.pipeline.store)

    async def aclose(self) -> None:
        await self.wrapping.connections.aclose()
