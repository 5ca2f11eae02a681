"""An upstream at a URL."""

import urllib.request
from collections.abc import Collection
from typing import Self

import aiohttp
from yarl import URL

from rehit.pipeline.exchange import Call, Headers, Reply, Request, UnreachableError, UpstreamError
from rehit.pipeline.reply import replies
from rehit.pipeline.request.credentials import names_credential, split_query
from rehit.upstreams.aiohttp_adapter import take_unread
from rehit.upstreams.services import service_root

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade".split()
)
_NOT_SENT = _HOP_BY_HOP | {b"host", b"content-length", b"accept-encoding", b"expect"}
_NOT_RELAYED = _HOP_BY_HOP | {b"content-length", b"content-encoding"}
_DECODED = frozenset({"", "identity", "gzip", "deflate", "br", "zstd"})  # by aiohttp
_CONNECT_SECONDS = 10


class HttpUpstream:
    """Forwards requests to a service over HTTP.

    With `key`, the gateway's own credential goes upstream in place of the client's.
    """

    def __init__(
        self,
        url: str,
        service: str | None = None,
        *,
        read_seconds: float = 600,
        key: str | None = None,
        key_header: str = "authorization",
        credential_headers: Collection[str] = (),
    ) -> None:
        self.root = service_root(url)
        self.service = service or self.root
        self._timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=read_seconds)
        self._own_key = key and (
            key_header,
            f"Bearer {key}" if key_header.lower() == "authorization" else key,
        )
        self._credential_headers = credential_headers
        self._proxy = _proxy_for(URL(self.root))
        self._session: aiohttp.ClientSession | None = None

    async def send(self, call: Call) -> Reply:
        request = call.request
        if not request.path.startswith("/"):  # a path such as `*@host/` would change the URL's host
            return replies.refusal(call.api, 400, "The request's path must start with a slash.")
        try:
            response = await (self._session or self._open_session()).request(
                request.method,
                self._url(request),
                headers=self._headers(request),
                data=request.rest or request.body or None,
                allow_redirects=False,
                proxy=self._proxy,
                middlewares=() if request.method == "POST" else (self._send_once,),
            )
        except (aiohttp.ClientError, OSError) as error:
            raise _failure(error, f"The upstream {self.root}") from None
        if response.status > 599:
            response.close()
            raise UpstreamError(f"The upstream answered with {response.status}, which is no HTTP status.")
        headers = _relayed_headers(response)
        if response.content.is_eof() and response.content.exception() is None:
            body = response.content.read_nowait()
            response.release()
            return Reply(response.status, headers, body)
        return Reply(response.status, headers, _ResponseChunks(response))

    async def aclose(self) -> None:
        if self._session is not None:
            await self._session.close()
            self._session = None

    async def _send_once(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """aiohttp resends a PUT or DELETE whose connection dropped, unless the error is not its own."""
        try:
            return await send(request)
        except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
            raise _failure(error, f"The upstream {self.root}") from None

    def _open_session(self) -> aiohttp.ClientSession:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=self._timeout,
            # A jar would send one tenant's cookies with another's requests.
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Content-Type", "User-Agent"),
            max_line_size=65536,
            max_field_size=65536,
        )
        return self._session

    def _url(self, request: Request) -> URL:
        path, query_string = request.path, request.query_string
        if self._own_key:
            query_string, _ = split_query(query_string, self._credential_headers)
        return URL(f"{self.root}{path}?{query_string}" if query_string else self.root + path, encoded=True)

    def _headers(self, request: Request) -> list[tuple[str, str]]:
        dropped = _NOT_SENT - {b"content-length"} if request.rest else _NOT_SENT
        headers = [
            (name.decode("latin-1"), value.decode("utf-8", "replace"))
            for name, value in _end_to_end(request.headers, dropped)
        ]
        if self._own_key:
            headers = [
                header for header in headers if not names_credential(header[0], self._credential_headers)
            ]
            headers.append(self._own_key)
        return headers


class _ResponseChunks:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        content = self._response.content
        try:
            chunk = await content.readany()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            if not (chunk := take_unread(content)):
                raise _failure(error, "The upstream") from None
        if not chunk:
            raise StopAsyncIteration
        return chunk

    async def aclose(self) -> None:
        if self._response.content.at_eof():
            self._response.release()
        else:
            self._response.close()


def _relayed_headers(response: aiohttp.ClientResponse) -> Headers:
    encoding, dropped = response.headers.get("content-encoding", "").lower(), _NOT_RELAYED
    if encoding not in _DECODED:
        dropped -= {b"content-encoding"}
    elif response.method == "HEAD" and not encoding:
        dropped -= {b"content-length"}
    return _end_to_end([(name.lower(), value) for name, value in response.raw_headers], dropped)


def _end_to_end(headers: Headers, dropped: frozenset[bytes]) -> Headers:
    for name, value in headers:
        if name == b"connection" and value != b"keep-alive":
            dropped |= {token.strip() for token in value.lower().split(b",")}
    return [header for header in headers if header[0] not in dropped]


def _failure(error: Exception, who: str) -> UpstreamError:
    """Rewords the error, since aiohttp's message can quote a URL whose query holds a credential."""
    if isinstance(error, aiohttp.ClientConnectorError):
        return UnreachableError(f"{who} cannot be reached: {error.strerror or type(error).__name__}.")
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return UnreachableError(f"{who} cannot be reached: no connection in {_CONNECT_SECONDS} s.")
    if isinstance(error, TimeoutError):
        return UpstreamError(f"{who} was silent for too long.", 504)
    return UpstreamError(f"{who} broke off ({type(error).__name__}).")


def _proxy_for(url: URL) -> str | None:
    """Read once: aiohttp's `trust_env` looks on every call, and would add credentials from .netrc."""
    proxies = urllib.request.getproxies_environment()
    local = url.host in ("localhost", "127.0.0.1", "::1")
    return None if local or urllib.request.proxy_bypass(url.host or "") else proxies.get(url.scheme)
