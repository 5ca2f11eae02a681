"""The connections to one origin."""

import asyncio
import socket
import ssl
import urllib.request
from base64 import b64encode
from functools import cache
from time import monotonic
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

import aiohappyeyeballs

from rehit.pipeline.exchange import UnreachableError, UpstreamError
from rehit.upstreams.client.connection import Connection

_CONNECT_SECONDS = 10
_IDLE_SECONDS = 30
_ADDRESS_SECONDS = 10
_NEXT_ADDRESS_SECONDS = 0.25  # RFC 8305: the next address is tried while the first may still answer


class Pool:
    """Opens connections to an origin, through the environment's proxy if there is one, and reuses them.

    It also fails the calls that the upstream leaves silent for `read_seconds`.
    """

    def __init__(self, root: str, read_seconds: float) -> None:
        self._name = f"The upstream {root}"
        self._url = url = urlsplit(root)
        self._proxy = _proxy_for(url)
        self._read_seconds = read_seconds
        self._open: set[Connection] = set()
        self._idle: dict[Connection, None] = {}  # the most recently used is last
        self._look_up: asyncio.Future[Any] | None = None  # shared, or a burst of calls would queue for DNS
        self._looked_up_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        authority = url.netloc if url.netloc.isascii() else url.netloc.encode("idna").decode()
        is_relayed = self._proxy is not None and url.scheme == "http"  # https goes through a tunnel
        self.target_prefix = f"http://{authority}" * is_relayed + quote(url.path, "/%:@,=+")
        self.own_headers = f"host: {authority}\r\n".encode() + self._proxy_credentials() * is_relayed

    def take_idle(self, max_idle_seconds: float) -> Connection | None:
        if self._idle and monotonic() - next(reversed(self._idle)).active_at <= max_idle_seconds:
            return self._idle.popitem()[0]
        return None

    async def connect(self) -> Connection:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                connection = await self._connect_to(self._proxy or self._url)
                if self._proxy and self._url.scheme == "https":
                    await self._open_tunnel(connection)
        except TimeoutError:
            cause = f"no connection in {_CONNECT_SECONDS} s"
        except (OSError, UnicodeError, UpstreamError) as error:
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        else:
            self._open.add(connection)
            self._keep_checking()
            return connection
        raise UnreachableError(f"{self._name} cannot be reached: {cause.rstrip('.')}.")

    def close(self) -> None:
        self._look_up = None
        if self._timer:
            self._timer.cancel()
            self._timer = None
        for connection in list(self._open):
            connection.fail(UpstreamError("The gateway is stopping."))

    async def _connect_to(self, url: SplitResult) -> Connection:
        loop, is_tls = asyncio.get_running_loop(), url.scheme == "https"
        look_up = self._look_up
        has_failed = look_up and look_up.done() and (look_up.cancelled() or look_up.exception())
        if look_up is None or has_failed or monotonic() - self._looked_up_at > _ADDRESS_SECONDS:
            finding = loop.getaddrinfo(url.hostname, _port(url), type=socket.SOCK_STREAM)
            look_up = self._look_up = asyncio.ensure_future(finding)
            self._looked_up_at = monotonic()
        addresses = await asyncio.shield(look_up)
        connected = await aiohappyeyeballs.start_connection(
            addresses, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS
        )
        _, connection = await loop.create_connection(
            lambda: Connection(self._name, self._idle.setdefault, self._forget),
            sock=connected,
            ssl=_tls() if is_tls else None,
            server_hostname=url.hostname if is_tls else None,
        )
        return connection

    async def _open_tunnel(self, connection: Connection) -> None:
        host = (self._url.hostname or "").encode("idna")
        target = b"%b:%d" % (b"[%b]" % host if b":" in host else host, _port(self._url))
        head = b"CONNECT %b HTTP/1.1\r\nhost: %b\r\n%b\r\n" % (target, target, self._proxy_credentials())
        response = connection.send("CONNECT", head)
        await response.until_headers()
        if response.status != 200:
            raise UpstreamError(f"the proxy answered {response.status}")
        secured = await connection.loop.start_tls(
            connection.transport, connection, _tls(), server_hostname=self._url.hostname
        )
        assert secured is not None
        connection.connection_made(secured)

    def _proxy_credentials(self) -> bytes:
        if self._proxy is None or self._proxy.username is None:
            return b""
        pair = unquote(f"{self._proxy.username}:{self._proxy.password or ''}")
        return b"proxy-authorization: Basic %b\r\n" % b64encode(pair.encode())

    def _forget(self, connection: Connection) -> None:
        self._open.discard(connection)
        self._idle.pop(connection, None)

    def _keep_checking(self) -> None:
        """One timer for all the connections, since a timer for each call costs more than the call's I/O."""
        if self._timer is None and self._open:
            self._timer = asyncio.get_running_loop().call_later(min(1, self._read_seconds / 4), self._check)

    def _check(self) -> None:
        now, self._timer = monotonic(), None
        for connection in list(self._open):
            silence = now - connection.active_at
            if connection in self._idle and silence > _IDLE_SECONDS:
                connection.close()
            elif connection.is_waiting_for_upstream() and silence > self._read_seconds:
                connection.fail(UpstreamError(f"{self._name} was silent for too long.", 504))
        self._keep_checking()


@cache
def _tls() -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.set_alpn_protocols(["http/1.1"])
    return context


def _port(url: SplitResult) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


def _proxy_for(url: SplitResult) -> SplitResult | None:
    host = url.hostname or ""
    proxy = urllib.request.getproxies_environment().get(url.scheme)
    if not proxy or host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(host):
        return None
    return urlsplit(proxy if "://" in proxy else f"http://{proxy}")
