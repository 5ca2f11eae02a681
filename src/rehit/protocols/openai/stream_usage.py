"""Asks for the usage of a chat or completions stream, and withholds it from a client that did not ask."""

import re
from urllib.parse import parse_qs

from rehit.protocols import sse
from rehit.protocols.framing import StreamFilter
from rehit.protocols.json_text import dumps, loads
from rehit.protocols.text import MISSHAPEN

_OPENAI = re.compile(r"(^|\.)api\.openai\.com$")
_AZURE = re.compile(r"\.(openai|cognitiveservices)\.azure\.(com|us)$")
_FIRST_AZURE_VERSION = "2024-10-21"  # earlier ones may refuse `stream_options`
_EVENT_END = re.compile(rb"(?<=\n\n)|(?<=\r\n\r\n)")
_NULL_USAGE = re.compile(rb', ?"usage": ?null|"usage": ?null, ?')


def takes_usage_option(service: str, query_string: str) -> bool:
    """Whether the service is known to report usage when asked, and only then."""
    host = service.removeprefix("https://").partition("/")[0]
    if _AZURE.search(host):
        return parse_qs(query_string).get("api-version", [_FIRST_AZURE_VERSION])[0] >= _FIRST_AZURE_VERSION
    return _OPENAI.search(host) is not None


class UsageFilter(StreamFilter):
    """Turns a stream with `include_usage` into the stream that the client would have had without it."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, chunk: bytes) -> bytes:
        *events, self._unfinished = _EVENT_END.split(self._unfinished + chunk)
        return b"".join(map(self._filtered, events))

    def flush(self) -> bytes:
        return self._unfinished

    def is_refusal(self, error_body: bytes) -> bool:
        return b"stream_options" in error_body or b"include_usage" in error_body

    def _filtered(self, event: bytes) -> bytes:
        event = _NULL_USAGE.sub(b"", event)
        if b'"usage"' not in event:
            return event
        try:
            ((name, data),) = sse.parse_events(event)
            chunk = loads(data)
            self.withheld = dumps(chunk.pop("usage")).decode()
        except MISSHAPEN:
            return event
        return sse.event(chunk, name.decode()) if chunk.get("choices") or chunk.get("error") else b""
