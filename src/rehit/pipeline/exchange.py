"""Requests and replies as the pipeline sees them, whichever server or client carries them."""

import io
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from typing import Any, NamedTuple, Protocol, Self

import msgspec

from rehit.core.entry import Scope
from rehit.core.errors import RehitError
from rehit.protocols.base import Api, ParsedRequest

Headers = list[tuple[bytes, bytes]]  # names in lower case


class RepeatedHeaders(list[tuple[bytes, bytes]]):
    """Headers that a client's requests share, and that nobody changes. `memo` keeps what they imply.

    A changed copy is a plain list, so it can never be taken for these.
    """

    __slots__ = ("memo",)

    def __init__(self, headers: Headers) -> None:
        super().__init__(headers)
        self.memo: dict[Hashable, Any] = {}


class UpstreamError(RehitError):
    """The upstream could not be reached, or broke off. The message holds no credential."""

    def __init__(self, message: str, status: int = 502) -> None:
        super().__init__(message)
        self.status = status

    def copy(self) -> Self:
        """For keeping, or for raising what was kept. A raised error holds its frames, and their requests."""
        return type(self)(str(self), self.status)


class UnreachableError(UpstreamError):
    """No connection was made, so the upstream never saw the request."""


class Chunks(Protocol):
    """A body that is still arriving. Whoever takes one closes it. A broken one raises UpstreamError."""

    def __aiter__(self) -> AsyncIterator[bytes]: ...

    async def aclose(self) -> None:
        """Give up the rest and free what it holds, even if nothing was read yet."""


class Request(msgspec.Struct):
    method: str
    path: str  # as the client sent it, still percent-encoded
    query_string: str
    headers: Headers
    body: bytes
    rest: AsyncIterator[bytes] | None = None  # in place of `body`, for an upload too large to hold
    token_owner: str = ""  # whose token the Authorization header holds, once that has been verified
    account: str = ""  # the caller's tenant, where a private gateway knows it without the credential

    def refreshing(self) -> "Request":
        """The same request, marked so that a cache further upstream does not answer it."""
        return msgspec.structs.replace(self, headers=[*self.headers, (b"cache-control", b"no-cache")])


class Reply(msgspec.Struct):
    """The body is decoded. The headers hold no length, encoding or hop-by-hop field."""

    status: int
    headers: Headers
    body: bytes | Chunks


Continuation = Callable[[], Awaitable[Reply]]  # finishes a request that has been read


class Call(msgspec.Struct):
    """A request on its way upstream. `api` and `query` are None on a route that is not cached."""

    request: Request
    scope: Scope
    api: Api | None = None
    query: ParsedRequest | None = None
    began_at: float = 0.0


class Upstream(Protocol):
    """A service that answers calls: a URL, a set of replicas, the engine, or an SDK's own transport."""

    @property
    def service(self) -> str:
        """What keys call it. Read for every request, so it is cheap; it changes when answers would."""

    async def send(self, call: Call) -> Reply:
        """Returns once the headers are there. Cancelling it abandons the call. Raises UpstreamError."""

    async def aclose(self) -> None: ...


class PagedUpstream:
    """An upstream that keeps KV pages in the cache's own store, as the embedded engine does."""

    model: str  # what its pages are labelled with


def is_inference_server(upstream: Upstream) -> bool:
    """Whether it is known to be vLLM, SGLang or rehit's engine. A wrapper must pass this on."""
    return isinstance(upstream, PagedUpstream) or getattr(upstream, "is_inference_server", False)


class ServiceSelector(ABC):
    """Several services, of which a request's path and model pick one."""

    @abstractmethod
    def choose(self, request: Request, model: str) -> Upstream:
        """Requests that would share a key get the same upstream. Raises BadRequest if none serves it."""


class Selection(NamedTuple):
    selector: Upstream | ServiceSelector
    upstream: Upstream


def header_value(headers: Headers, name: bytes) -> str:
    for candidate, value in headers:
        if candidate == name:
            return value.decode("latin-1")
    return ""


async def discard(reply: Reply) -> None:
    if not isinstance(reply.body, bytes):
        await reply.body.aclose()


async def whole_body(reply: Reply) -> bytes:
    if isinstance(reply.body, bytes):
        return reply.body
    try:
        held = io.BytesIO()  # it grows in place, where a join would copy a long body all at once
        async for chunk in reply.body:
            held.write(chunk)
        return held.getvalue()
    finally:
        await reply.body.aclose()
