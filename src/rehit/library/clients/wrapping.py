"""Answers an SDK's HTTP requests from the pipeline, whichever HTTP library carries them."""

import asyncio
import concurrent.futures
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from rehit.core.disabling import is_disabled
from rehit.library.clients.owners import Owner, is_signed, owner_of
from rehit.library.clients.pipeline_thread import PipelineThread, Submit
from rehit.library.clients.upstreams import (
    CLIENT_FAILED,
    AsyncSender,
    AsyncUpstream,
    ClientUpstream,
    HttpRequest,
    Sender,
    SyncUpstream,
    would_stall_a_pump,
)
from rehit.library.notices import warn
from rehit.library.section import Section, refreshing_since, write_through
from rehit.pipeline.exchange import Chunks, Headers, Reply, Request, UpstreamError
from rehit.protocols.registry import find_api
from rehit.stores.tiered.store import TieredStore
from rehit.upstreams.services import service_root

_NO_ANSWER = "An identical call has not answered in time."


class Answer(NamedTuple):
    status: int
    headers: Headers
    body: "bytes | Relay"


def is_cached(method: str, url: str) -> bool:
    return not is_disabled() and find_api(method, urlsplit(url).path) is not None


@dataclass(eq=False)
class Wrapping:
    """The settings of one wrapped client, which turn its HTTP requests into the pipeline's."""

    pipeline: PipelineThread
    service: str | None
    controls: Headers  # for requests that do not set their own
    generations: Section  # for a LangChain model that holds no SDK client
    base_url: str = ""
    cloud_client: Any = None  # a client whose AWS or Google credentials name the tenant

    def answer(self, request: HttpRequest, sender: Sender) -> Answer | None:
        """None if the request cannot be cached, and must be sent as it is."""
        owner = self._owner_of(request)
        if owner is None and is_signed(request.headers):
            return None
        if not would_stall_a_pump():
            return self._answer(request, owner, sender)
        # This call blocks its event loop, so joining an identical async call on that loop would deadlock.
        # Look only in the store, and on a miss make a separate call.
        stored = self._answer(request, owner, sender, (b"cache-control", b"only-if-cached"))
        if stored.status < 300:
            return stored
        return self._answer(request, owner, sender, (b"cache-control", b"no-cache"))

    async def aanswer(self, request: HttpRequest, sender: AsyncSender) -> Answer | None:
        owner = self._owner_of(request)
        if owner is None and is_signed(request.headers):
            return None
        for _ in range(2):
            asked, upstream = self._exchange(request, owner, sender, AsyncUpstream)
            future, submit = self.pipeline.handle(asked, upstream)
            waiting = asyncio.wrap_future(future)
            try:
                await asyncio.wait([waiting], timeout=sender.wait_seconds)
                if not waiting.done() and not upstream.was_used:
                    raise sender.timed_out(_NO_ANSWER)
                await asyncio.wait([waiting])
                with _as_transport_errors(upstream):
                    reply = future.result()
            finally:
                waiting.cancel()
            if not _leader_failed(reply, upstream):
                break
        if upstream.was_used and isinstance(reply.body, bytes):
            await asyncio.to_thread(write_through, self.pipeline.store)
        return self._delivered(reply, submit, upstream)

    def _answer(
        self, request: HttpRequest, owner: Owner | None, sender: Sender, *controls: tuple[bytes, bytes]
    ) -> Answer:
        for _ in range(2):
            asked, upstream = self._exchange(request, owner, sender, SyncUpstream)
            asked.headers += controls
            future, submit = self.pipeline.handle(asked, upstream)
            try:
                with _as_transport_errors(upstream):
                    try:
                        reply = future.result(sender.wait_seconds)
                    except TimeoutError:
                        if not upstream.was_used:
                            raise sender.timed_out(_NO_ANSWER) from None
                        reply = future.result()
            finally:
                future.cancel()
            if not _leader_failed(reply, upstream):
                break
        if upstream.was_used and isinstance(reply.body, bytes):
            write_through(self.pipeline.store)
        return self._delivered(reply, submit, upstream)

    def _owner_of(self, request: HttpRequest) -> Owner | None:
        owner, cause = None, "its client does not hold the keys that signed it"
        try:
            if self.cloud_client is not None:
                owner = owner_of(request, self.cloud_client)
        except Exception as error:  # reading credentials runs the SDK's code, which may have changed
            cause = f"its credentials cannot be read ({type(error).__name__})"
        if owner is None and is_signed(request.headers):
            warn(f"A signed request was not cached: {cause}. Wrap a client after choosing its credentials.")
        return owner

    def _exchange(
        self, request: HttpRequest, owner: Owner | None, sender: Sender, kind: type[ClientUpstream]
    ) -> tuple[Request, ClientUpstream]:
        url, base = urlsplit(request.url), urlsplit(self.base_url)
        prefix = _service_prefix(url.path, base.path if url[:2] == base[:2] else "")
        root = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{prefix}"
        is_named = request.url.startswith(self.base_url)
        service = self.service if self.service and is_named else service_root(root) + sender.socket_path
        headers = owner.lasting_headers(self.pipeline.store.secret) if owner else request.headers
        given = {name for name, _ in headers} - {b"rehit-tags"}
        headers = [*headers, *(header for header in self.controls if header[0] not in given)]
        asked = Request(request.method, url.path[len(prefix) :], url.query, headers, request.body)
        upstream = kind(sender, root, service, owner.authorized if owner else None)
        return asked.refreshing() if refreshing_since.get() >= 0 else asked, upstream

    def _delivered(self, reply: Reply, submit: Submit, upstream: ClientUpstream) -> Answer:
        if isinstance(reply.body, bytes):
            return Answer(
                reply.status, [*reply.headers, (b"content-length", b"%d" % len(reply.body))], reply.body
            )
        return Answer(reply.status, reply.headers, Relay(reply.body, submit, upstream, self.pipeline.store))


def _service_prefix(path: str, base_path: str) -> str:
    """The part of the path that a gateway would have in its --upstream."""
    for marker in ("/v1/", "/openai/deployments/"):
        if marker in path:
            return path[: path.rindex(marker)]
    return base_path.rstrip("/") if path.startswith(base_path) else ""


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
        raise upstream.error or upstream.sender.broke_off(str(error)) from None
    except concurrent.futures.CancelledError:
        raise upstream.sender.broke_off("The cache was closed during the call.") from None


async def _result(future: "concurrent.futures.Future[Any]") -> Any:
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) is not None and not task.cancelling():
            raise concurrent.futures.CancelledError from None  # by the cache, not by the caller
        raise


@dataclass(eq=False)
class Relay:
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
        if upstream.is_drained and upstream.api and (chunk is None or upstream.api.is_ending(chunk)):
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
