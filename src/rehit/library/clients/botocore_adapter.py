"""A copy of a boto3 client whose HTTP session is the cache. All use of botocore's endpoint is here."""

import copy
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from botocore.awsrequest import AWSResponse, HeadersDict
from botocore.exceptions import HTTPClientError, ReadTimeoutError

from rehit.core.errors import ConfigError
from rehit.library.clients.upstreams import HttpRequest
from rehit.library.clients.wrapping import Relay, Wrapping, is_cached
from rehit.pipeline.exchange import Headers


def wrap_boto(client: Any, wrapping: Wrapping) -> Any:
    if (service := client.meta.service_model.service_name) != "bedrock-runtime":
        raise ConfigError(f"wrap caches boto3's 'bedrock-runtime' client, and this one is for {service!r}.")
    session: Any = getattr(getattr(client, "_endpoint", None), "http_session", None)
    if isinstance(session, _CachingSession):
        session = session.original
    if not hasattr(getattr(session, "_manager", None), "pools"):
        raise ConfigError("wrap does not work with this version of botocore. Upgrade rehit.")
    wrapping = replace(wrapping, base_url=client.meta.endpoint_url, cloud_client=client)
    wrapped = object.__new__(type(client))  # `copy` would recurse in the client's `__getattr__`
    vars(wrapped).update(vars(client), _endpoint=copy.copy(client._endpoint))
    config = client.meta.config
    wait_seconds = config.read_timeout and config.read_timeout + (config.connect_timeout or 0)
    wrapped._endpoint.http_session = _CachingSession(wrapping, session, wait_seconds)
    return wrapped


@dataclass(eq=False)
class _CachingSession:
    """Sends the cacheable requests through the pipeline. Each process has connections of its own."""

    wrapping: Wrapping
    original: Any
    wait_seconds: float | None
    _by_process: dict[int, Any] = field(default_factory=dict)

    def send(self, request: Any) -> Any:
        if (session := self._by_process.get(pid := os.getpid())) is None:
            session = self._by_process.setdefault(pid, _with_empty_pool(self.original))
        if not is_cached(request.method, request.url):
            return session.send(request)
        if hasattr(request.body, "read"):
            request.body = request.body.read()
        headers = [(name.lower().encode(), _bytes(value)) for name, value in request.headers.items()]
        asked = HttpRequest(request.method, request.url, headers, _bytes(request.body or b""))
        if (answer := self.wrapping.answer(asked, _Sender(session, request, self.wait_seconds))) is None:
            return session.send(request)
        raw = io.BytesIO(answer.body) if isinstance(answer.body, bytes) else _RelayFile(answer.body)
        names = {name.decode("latin-1"): value.decode("latin-1") for name, value in answer.headers}
        return AWSResponse(request.url, answer.status, names, _Body(raw))

    def close(self) -> None:
        self._by_process.pop(os.getpid(), self.original).close()
        self.original.close()


@dataclass
class _Sender:
    session: Any
    original: Any
    wait_seconds: float | None
    socket_path: str = ""

    @contextmanager
    def send(self, request: HttpRequest) -> Iterator[tuple[int, Headers, Iterator[bytes]]]:
        prepared = copy.copy(self.original)
        prepared.url, prepared.body = request.url, request.body
        prepared.headers = HeadersDict({name.decode(): value for name, value in request.headers})
        # botocore reads any other reply whole, which also checks its length.
        is_stream = prepared.stream_output = request.url.endswith("-stream")
        response = self.session.send(prepared)
        headers = [(name.encode(), value.encode("latin-1")) for name, value in response.headers.items()]
        try:
            yield (
                response.status_code,
                headers,
                response.raw.stream() if is_stream else iter([response.content]),
            )
        finally:
            response.raw.close()
            response.raw.release_conn()

    def timed_out(self, message: str) -> Any:
        return ReadTimeoutError(endpoint_url=self.original.url, error=message)

    def broke_off(self, message: str) -> Any:
        return HTTPClientError(error=message)


class _RelayFile(io.RawIOBase):
    def __init__(self, relay: Relay) -> None:
        self._relay, self._chunks, self._rest = relay, filter(None, relay), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size

    def close(self) -> None:
        if not self.closed:
            self._relay.close()
        super().close()


class _Body(io.BufferedReader):
    """What botocore reads of a urllib3 response."""

    def stream(self, *_: object, **__: object) -> Iterator[bytes]:
        return iter(self.read1, b"")


def _with_empty_pool(session: Any) -> Any:
    own = copy.copy(session)
    own._manager, own._proxy_managers = copy.copy(session._manager), {}
    own._manager.pools = type(session._manager.pools)()
    return own


def _bytes(value: Any) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)
