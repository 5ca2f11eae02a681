"""POST …/audio/speech and …/images/generations"""

import math
from typing import Any

from rehit.core.reasons import Reason
from rehit.protocols import sse
from rehit.protocols.base import Answer, ParsedRequest, Unstorable, is_random
from rehit.protocols.generic.expiring_urls import usable_until
from rehit.protocols.generic.whole import WholeRequestApi
from rehit.protocols.json_text import loads
from rehit.protocols.openai.provider import OpenAiApi


class _MediaApi(OpenAiApi, WholeRequestApi):
    framing = sse.SSE
    harmless = frozenset({"user"})
    final_event: str

    def is_ending(self, tail: bytes) -> bool:
        return tail.endswith(b"\n") and self.final_event.encode() in tail

    def _read_stream(self, body: bytes) -> tuple[dict[str, Any], Reason | None]:
        events = [loads(data) for _, data in sse.parse_events(body) if data != b"[DONE]"]
        kinds = [event["type"] for event in events]
        if "error" in kinds or any(event.get("error") for event in events):
            return {}, Reason.ERROR
        if kinds[-1:] != [self.final_event] or not sse.SSE.ends_cleanly(body):
            return {}, Reason.CUT
        finals = [event for event in events if event["type"] == self.final_event]
        return {"data": finals, "usage": finals[-1].get("usage")}, None


class SpeechApi(_MediaApi):
    """OpenAI's text to speech. The reply is the sound itself, or events that carry it."""

    name = "speech"
    route = "/audio/speech"
    final_event = "speech.audio.done"
    result_fields = ("data", "audio_data")

    def is_relayed(self, query: ParsedRequest, content_type: str) -> bool:
        return _is_sound(content_type) or self.is_stream(content_type)

    def read(self, query: ParsedRequest, content_type: str, body: bytes) -> Answer | Unstorable:
        if not _is_sound(content_type):
            return super().read(query, content_type, body)
        return (
            Answer(body=body, content_type=content_type, form=query.form)
            if body
            else Unstorable(Reason.EMPTY)
        )

    def _asks_for_stream(self, fields: dict[str, Any], path: str) -> bool:
        return fields.get("stream_format") == "sse"


class ImagesApi(_MediaApi):
    """OpenAI's image generation. Every call draws a new picture, so each request is a sample."""

    name = "images"
    route = "/images/generations"
    prompt_field = "prompt"
    final_event = "image_generation.completed"

    def asks_for_sample(self, query: ParsedRequest, by_default: bool) -> bool:
        return is_random(None, query.body.get("seed"), by_default=True)

    def read(self, query: ParsedRequest, content_type: str, body: bytes) -> Answer | Unstorable:
        answer, wanted = super().read(query, content_type, body), query.body.get("n")
        if isinstance(answer, Answer) and type(wanted) is int and len(self._images(answer)) < wanted:
            return Unstorable(Reason.UNFINISHED, answer.usage)
        return answer

    def expiry(self, answer: Answer, now: float) -> float:
        urls = [image["url"] for image in self._images(answer) if image.get("url")]
        return min((usable_until(str(url), now) for url in urls), default=math.inf)

    def _images(self, answer: Answer) -> list[dict[str, Any]]:
        reply = (
            self._read_stream(answer.body)[0] if self.is_stream(answer.content_type) else loads(answer.body)
        )
        return list(reply["data"])

    def _fault(self, reply: dict[str, Any]) -> Reason | None:
        has_images = reply["data"] and all(
            image.get("b64_json") or image.get("url") for image in reply["data"]
        )
        return None if has_images else Reason.EMPTY


def _is_sound(content_type: str) -> bool:
    return content_type.lower().startswith(("audio/", "application/octet-stream", "application/ogg"))
