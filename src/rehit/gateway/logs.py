"""The gateway's log: its two formats, and the line that `--verbose` writes for each request."""

import asyncio
import logging
import sys
import time
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import msgspec

from rehit.gateway.observing import OnEnd
from rehit.pipeline.exchange import Reply, Request, header_value
from rehit.pipeline.reply import status

_FLUSH_SECONDS = 0.02


def configure_logging(log_format: str) -> None:
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonFormatter() if log_format == "json" else text)
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(log_format == "json")
    logging.getLogger("rehit").setLevel(logging.INFO)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage().encode(errors="replace").decode()
        details = {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        return _json_line(record.created, record.levelname, message, details)


class RequestLog:
    """Writes one line for each request, with no query string, header or body: those can hold secrets.

    Lines go to standard error in batches, since a `logging` call takes longer than a hit does.
    """

    def __init__(self, log_format: str) -> None:
        self._is_json = log_format == "json"
        self._lines: list[str] = []

    def on_start(self, request: Request) -> OnEnd:
        return partial(self._add, request.method, request.path, time.perf_counter())

    def flush(self) -> None:
        lines, self._lines = self._lines, []
        with suppress(OSError):  # a closed terminal fails no request
            sys.stderr.write("".join(lines))
            sys.stderr.flush()

    def _add(
        self, method: str, path: str, started: float, reply: Reply | None, _: int | None, is_complete: bool
    ) -> None:
        milliseconds, now = (time.perf_counter() - started) * 1000, time.time()
        outcome = _outcome(header_value(reply.headers, status.NAME)) if reply else "client left"
        if reply and not is_complete:
            outcome += " cut"
        if not self._lines:
            asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self.flush)
        code = reply.status if reply else None
        if self._is_json:
            facts = {"method": method, "path": path, "status": code, "outcome": outcome}
            line = _json_line(now, "INFO", "request", {**facts, "ms": round(milliseconds, 2)}) + "\n"
        else:
            line = f"{_clock(int(now))} INFO {method} {path} {code or '-'} {outcome} {milliseconds:.1f} ms\n"
        self._lines.append(line)


@lru_cache(maxsize=1024)
def _outcome(cache_status: str) -> str:
    parameters = status.parameters([(status.NAME, cache_status.encode("latin-1"))])
    return " ".join(value or name for name, value in parameters.items() if name != "key") or "refused"


@lru_cache(maxsize=1)
def _clock(second: int) -> str:
    return time.strftime("%H:%M:%S", time.localtime(second))


@lru_cache(maxsize=1)
def _date_and_time(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def _json_line(at: float, level: str, message: str, details: dict[str, Any]) -> str:
    stamp = f"{_date_and_time(int(at))}.{int(at % 1 * 1000):03d}Z"
    return msgspec.json.encode(
        {"time": stamp, "level": level.lower(), "message": message, **details}
    ).decode()
