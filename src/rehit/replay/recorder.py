"""Writes the log of `--record`."""

import gzip
import logging
import os
import threading
import time
from base64 import b64encode
from collections import deque
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from rehit.core.bounded import BoundedMap
from rehit.core.errors import ConfigError
from rehit.files.json_rows import parse_json
from rehit.pipeline.exchange import Chunks, Reply, Request, header_value
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.reply import status
from rehit.pipeline.request.context import Context, Contexts
from rehit.pipeline.request.credentials import names_credential, split_query
from rehit.pipeline.request.rules import Rules
from rehit.protocols.base import Answer, Api, BadRequest
from rehit.protocols.json_text import dumps
from rehit.protocols.registry import find_api
from rehit.protocols.screening import all_text
from rehit.protocols.text import TextApi
from rehit.replay.log import LOG_VERSION, LogRecord, masked

log = logging.getLogger("rehit")

MAX_WAITING_BYTES = 64_000_000

_FLUSH_SECONDS = 0.2
_BYTES_PER_EXCHANGE = 1000  # besides its bodies
_MAX_REMEMBERED, _MAX_REMEMBERED_BYTES = 1024, 16_000
_STEERING = (
    "cache-control",
    *(f"rehit-{name}" for name in "namespace sample run match max-error tags ttl".split()),
)


class _Exchange(msgspec.Struct):
    api: Api
    prefix: str
    request: Request
    reply: Reply
    body: bytes
    time: float
    seconds: float
    size: int


class Recorder:
    """Logs requests and their replies for `rehit replay`, from a background thread.

    Only whole lines are appended, so several workers can share the file. A name ending in `.gz` is
    compressed.
    """

    def __init__(
        self,
        path: str | Path,
        secret: bytes,
        options: PipelineOptions,
        upstream_cookies: Callable[[Context], frozenset[str] | None] = lambda _: None,
    ) -> None:
        self._secret, self._options, self._upstream_cookies = secret, options, upstream_cookies
        self._contexts = Contexts(secret, options)
        self._rules = Rules(options.exclude)
        self._is_packed = str(path).lower().endswith(".gz")
        try:
            self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        except OSError as error:
            raise ConfigError(f"cannot record to {path}: {error.strerror}") from None
        self._waiting: deque[_Exchange] = deque()
        # Each count has one writer, so they need no lock.
        self._bytes_taken = self._bytes_done = self.num_dropped = 0
        self._hit_lines: BoundedMap[tuple[bytes, bytes, bytes, str], bytes] = BoundedMap(_MAX_REMEMBERED)
        self._warnings: set[str] = set()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rehit-record", daemon=True)
        self._thread.start()

    def watch(self, request: Request, reply: Reply, started: float, prefix: str = "") -> Reply:
        """Queues the exchange, and returns the reply to send. `started` is `perf_counter()` on arrival.

        `prefix` is the service's, which the path has lost. Without it, `rehit warm` would call another.
        """
        api = find_api(request.method, request.path, request.body)
        if api is None:
            return reply

        if isinstance(reply.body, bytes):
            self._take(api, prefix, request, reply, started, reply.body)
            return reply
        take = partial(self._take, api, prefix, request, reply, started)
        return Reply(reply.status, reply.headers, _TeedBody(reply.body, take, self._options.max_answer_bytes))

    def close(self) -> None:
        """Writes the queued exchanges and closes the file."""
        if not self._closing.is_set():
            self._closing.set()
            self._thread.join(10)

    def _take(
        self, api: Api, prefix: str, request: Request, reply: Reply, started: float, body: bytes
    ) -> None:
        size = len(request.body) + len(body) + _BYTES_PER_EXCHANGE
        if self._bytes_taken - self._bytes_done + size > MAX_WAITING_BYTES:
            self.num_dropped += 1
            return
        self._bytes_taken += size
        seconds = time.perf_counter() - started
        self._waiting.append(_Exchange(api, prefix, request, reply, body, time.time(), seconds, size))

    def _run(self) -> None:
        while not self._closing.wait(_FLUSH_SECONDS):
            self._flush()
        self._flush()
        os.close(self._file)

    def _flush(self) -> None:
        lines = []
        for _ in range(len(self._waiting)):
            exchange = self._waiting.popleft()
            try:
                if rest := self._rest_of_line(exchange):
                    lines.append(b'{"rehit_log":%d,"time":%.3f,%b\n' % (LOG_VERSION, exchange.time, rest))
            except Exception as error:
                self._warn(f"A request could not be recorded ({type(error).__name__}).")
            self._bytes_done += exchange.size
        if self.num_dropped:
            self._warn("Requests arrive faster than they can be recorded, so the log leaves some out.")
        if lines:
            self._append(gzip.compress(b"".join(lines), 1) if self._is_packed else b"".join(lines))

    def _rest_of_line(self, exchange: _Exchange) -> bytes:
        """All that follows the time. A repeated hit has the same, so it is not parsed again."""
        request, served, name = exchange.request, header_value(exchange.reply.headers, status.NAME), None
        if served.startswith("rehit; hit") and exchange.size < _MAX_REMEMBERED_BYTES:
            digest = self._contexts.of(request, exchange.api).digest
            name = (digest, request.body, exchange.body, exchange.prefix + served)
            if rest := self._hit_lines.get(name):
                return rest
        if (record := self._describe(exchange)) is None:
            return b""
        fields = msgspec.to_builtins(record)
        del fields["rehit_log"], fields["time"]
        rest = dumps(fields)[1:]
        if name:
            self._hit_lines[name] = rest
        return rest

    def _append(self, data: bytes) -> None:
        try:
            written = os.write(self._file, data)
            if written < len(data):  # the disk is full, and half a line would spoil the next
                os.ftruncate(self._file, os.fstat(self._file).st_size - written)
                raise OSError("only a part was written")
        except OSError as error:
            self._warn(f"The log of requests cannot be written: {error.strerror or error}.")

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning(message)

    def _describe(self, exchange: _Exchange) -> LogRecord | None:
        api, request, reply = exchange.api, exchange.request, exchange.reply
        try:
            context = self._contexts.of(request, api)
            if upstream_cookies := self._upstream_cookies(context):  # they name no tenant
                context = self._contexts.of(request, api, upstream_cookies)
            query = api.parse(request.body, context.headers, self._options.ignore, request.path)
        except BadRequest:
            return None
        if query is None:
            return None
        record = LogRecord(
            rehit_log=LOG_VERSION, time=round(exchange.time, 3), path=exchange.prefix + request.path
        )
        outcome = None
        if reply.status == 200:
            outcome = api.read(query, header_value(reply.headers, b"content-type"), exchange.body)
        answer = outcome if isinstance(outcome, Answer) else None
        subject = query.body, query.model, request.path, context.scope.namespace
        if query.bypass or not context.scope.may_store:
            record.bypass = query.bypass or "no-store"
        elif self._rules and (
            self._rules.exclude(*subject)
            or (answer and self._rules.exclude(*subject, all_text(answer, api.framing)))
        ):
            record.bypass = "rule"
        if record.bypass:
            return record
        body = masked(query.body, self._secret)
        is_json = api.is_json(request.body, context.headers)
        if not is_json and body != query.body:  # a form or a binary body is logged whole or not at all
            record.bypass = "credential"
            return record
        self._add_request(record, request, context)
        if is_json and _reads_back(body):
            record.body = body
        else:
            record.body_base64 = b64encode(dumps(body) if is_json else request.body).decode()
        record.failed = answer is None
        if answer:
            record.usage, record.answer_bytes = answer.usage, len(answer.body)
            served = status.parameters(reply.headers)
            # A semantic hit's answer is another question's, and would make a replay find every match right.
            is_own = served.get("detail") != "semantic"
            text = api.answer_text(answer) if isinstance(api, TextApi) and is_own else None
            record.answer = text and text.encode(errors="replace").decode()
            if "hit" not in served:
                record.seconds = round(exchange.seconds, 4)
        return record

    def _add_request(self, record: LogRecord, request: Request, context: Context) -> None:
        secret_names = {name.lower() for name in self._options.credential_headers}
        if public := split_query(request.query_string, secret_names)[0]:
            record.path += f"?{public}"
        record.tenant, record.headers = context.scope.tenant, context.headers | context.unknown_headers
        for name in (*_STEERING, *map(str.lower, self._options.vary_headers)):
            values = [
                value.decode(errors="replace") for found, value in request.headers if found == name.encode()
            ]
            if values and not names_credential(name, secret_names):
                record.headers[name] = ",".join(values)


def _reads_back(body: dict[str, Any]) -> bool:
    """Whether the body survives a round trip through JSON. A huge integer, for example, does not."""
    try:
        return bool(parse_json(dumps([body]).decode()) == [body])
    except ValueError:
        return False


class _TeedBody:
    """Passes a streamed body through, and gives `take` a copy when the body is closed."""

    def __init__(self, body: Chunks, take: Callable[[bytes], None], max_bytes: int) -> None:
        self._body, self._room = body, max_bytes
        self._take: Callable[[bytes], None] | None = take
        self._chunks: list[bytes] = []

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._body:
            self._room -= len(chunk)
            if self._room >= 0:
                self._chunks.append(chunk)
            yield chunk

    async def aclose(self) -> None:
        take, self._take = self._take, None
        if take:
            take(b"".join(self._chunks))
        await self._body.aclose()
