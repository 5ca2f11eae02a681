"""What Ollama's APIs share: errors, and streams of one JSON object a line."""

from contextlib import suppress

from rehit.protocols.base import Api
from rehit.protocols.framing import Events, Framing
from rehit.protocols.json_text import dumps, loads


class OllamaApi(Api):
    """The base of Ollama's native APIs."""

    version_prefix = prefix_pattern = ""

    def error_body(self, status: int, message: str) -> bytes:
        return dumps({"error": message})


class JsonLines(Framing):
    content_type = "application/x-ndjson"

    def could_be_stream(self, body: bytes) -> bool:
        return b"}\n" in body or b"}\r\n" in body

    def events(self, body: bytes) -> Events:
        *lines, rest = body.split(b"\n")
        with suppress(ValueError):  # clients read a last line that lacks its line break too
            lines.append(dumps(loads(rest)))
        return [(b"", line) for line in lines if line.strip()]

    def ends_cleanly(self, body: bytes) -> bool:
        return body.endswith(b"\n")
