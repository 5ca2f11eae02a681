"""POST …/audio/transcriptions: a multipart form, keyed on the audio's bytes and the other fields."""

import re
from collections.abc import Mapping, Sequence
from email.message import Message
from pathlib import PurePosixPath
from typing import Any

from blake3 import blake3

from rehit.core.entry import Layer
from rehit.core.reasons import Reason
from rehit.protocols import sse
from rehit.protocols.base import PLAIN, STREAM, Answer, Api, ParsedRequest, Unstorable, is_random
from rehit.protocols.canonical import bypassed, identity_headers, identity_of, is_encoded, model_name
from rehit.protocols.ignore import IgnoreRule, rules_for, without_fields
from rehit.protocols.json_text import loads
from rehit.protocols.multipart import form_parts
from rehit.protocols.openai.provider import OpenAiApi
from rehit.protocols.remote_content import is_url
from rehit.protocols.text import MISSHAPEN, is_blank

_TEXT_FORMATS = ("text", "srt", "vtt")
_REMOTE_FIELDS = ("url", "file_url", "file_id")
_DONE = b'"transcript.text.done"'


class TranscriptionsApi(OpenAiApi):
    """OpenAI's speech to text. A stream holds other fields than a plain reply, so each has its own key."""

    name = "transcriptions"
    route = "/audio/transcriptions"
    layer = Layer.TRANSCRIPTION
    framing = sse.SSE
    header_names = (*Api.header_names, "content-type")

    def _parse(
        self, body: bytes, headers: Mapping[str, str], ignore: Sequence[IgnoreRule], path: str
    ) -> ParsedRequest | None:
        form_type = Message()
        form_type["content-type"] = headers.get("content-type", "")
        values: dict[str, list[Any]] = {}
        try:
            boundary = form_type.get_boundary()
            if form_type.get_content_type() != "multipart/form-data" or not boundary:
                return None
            if is_encoded(headers):
                return bypassed(Reason.ENCODED)
            for part_headers, data in form_parts(body, boundary.encode("latin-1")):
                name, value = _field(part_headers, data)
                values.setdefault(name, []).append(value)
        except MISSHAPEN:  # the email package raises TypeError too, on a header's odd parameters
            return bypassed(Reason.UNUSUAL)
        fields = {name: given[0] if len(given) == 1 else given for name, given in sorted(values.items())}
        if type(fields.get("file")) is not dict or any(name in fields for name in _REMOTE_FIELDS):
            return bypassed(Reason.UNUSUAL, fields.get("model"))
        model, stream = model_name(fields.get("model")), str(fields.get("stream")).lower() in ("true", "1")
        canonical = {name: value for name, value in fields.items() if name != "user"}
        if canonical.get("stream") == "false":
            del canonical["stream"]
        canonical = without_fields(canonical, rules_for(ignore, model))
        keyed_headers = identity_headers(headers)
        return ParsedRequest(
            body=fields,
            model=model,
            identity=identity_of(keyed_headers, canonical),
            form=STREAM if stream else PLAIN,
            stream=stream,
            canonical=canonical,
            headers=keyed_headers,
        )

    def asks_for_sample(self, query: ParsedRequest, by_default: bool) -> bool:
        # Without a temperature, these models decode greedily.
        return is_random(query.body.get("temperature") or None, query.body.get("seed"), by_default=False)

    def has_remote_content(self, query: ParsedRequest) -> bool:
        return any(is_url(query.body.get(name)) for name in ("url", "file_url", "file"))

    def read(self, query: ParsedRequest, content_type: str, body: bytes) -> Answer | Unstorable:
        try:
            if self.is_stream(content_type):
                reply, fault = _last_event(body)
            elif query.body.get("response_format") in _TEXT_FORMATS:
                reply, fault = _text_reply(content_type, body), None
            else:
                reply, fault = loads(body), None
            usage = self.usage(reply.get("usage"))
            fault = fault or (
                Reason.ERROR if reply.get("error") else Reason.EMPTY if is_blank(reply["text"]) else None
            )
        except MISSHAPEN:
            return Unstorable(Reason.MALFORMED)
        if fault:
            return Unstorable(fault, usage)
        return Answer(body=body, content_type=content_type, form=query.form, usage=usage)

    def render(self, query: ParsedRequest, answer: Answer) -> tuple[str, bytes] | None:
        return (answer.content_type, answer.body) if query.form == answer.form else None

    def is_ending(self, tail: bytes) -> bool:
        return any(_DONE in data or data == b"[DONE]" for _, data in sse.last_events(tail, 2))


def _field(headers: Message, data: bytearray) -> tuple[str, Any]:
    """A part's name, and its text or a description of its file. Raises ValueError."""
    name, file_name = headers.get_param("name", header="content-disposition"), headers.get_filename()
    names = [header.lower() for header in headers]
    if not isinstance(name, str) or len(set(names)) != len(names) or "content-transfer-encoding" in names:
        raise ValueError("an ambiguous part")
    if file_name is None and name != "file":
        if headers.get_content_charset() not in (None, "utf-8", "us-ascii"):
            raise ValueError("text in another encoding")
        return name, str(data, "utf-8")
    # Servers choose a decoder by the extension or the type. The rest of the name cannot matter.
    return name, {
        "digest": blake3(data).hexdigest(),
        "extension": PurePosixPath(file_name or "").suffix.lower(),
        "type": headers.get("content-type", ""),
    }


def _text_reply(content_type: str, body: bytes) -> dict[str, Any]:
    """Some servers send JSON, or an error in it, whatever was asked for."""
    if "html" in content_type.lower():
        raise ValueError("a web page")
    if "json" in content_type.lower() and body.lstrip().startswith(b"{"):
        reply: dict[str, Any] = loads(body)
        return reply
    return {"text": re.sub(r"^\s*WEBVTT", "", body.decode(errors="replace"))}


def _last_event(body: bytes) -> tuple[dict[str, Any], Reason | None]:
    """The stream's final event, and its fault. vLLM streams chat chunks here, and ends in [DONE]."""
    reply: dict[str, Any] = {"text": ""}
    fault: Reason | None = Reason.CUT
    has_stopped = False
    for name, data in sse.parse_events(body):
        if data == b"[DONE]":
            fault = fault and (None if has_stopped else Reason.UNFINISHED)
            continue
        event = loads(b'{"type":"error"}' if name == b"error" else data)
        if event.get("error") or event.get("type") == "error":
            return reply, Reason.ERROR
        if event.get("type") == "transcript.text.done":
            reply, fault = event, None
        elif "choices" in event:
            for choice in event["choices"]:
                reply["text"] += choice["delta"].get("content") or ""
                has_stopped |= choice.get("finish_reason") == "stop"
        elif "type" not in event:  # this dialect has no final event, so a cut stream would look complete
            fault = Reason.UNFINISHED
    return reply, fault
