"""POST …/models/NAME:generateContent and :streamGenerateContent, on the Gemini API and on Vertex AI."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Final

from msgspec.structs import replace

from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.protocols import sse
from rehit.protocols.base import (
    JSON_TYPE,
    PLAIN,
    STREAM,
    Answer,
    ParsedRequest,
    Resemblance,
    Unstorable,
    field_at,
)
from rehit.protocols.conversation import Conversation
from rehit.protocols.framing import Events
from rehit.protocols.gemini import request, streams
from rehit.protocols.gemini.provider import GoogleApi, gemini_usage, listed
from rehit.protocols.generic.expiring_urls import usable_until
from rehit.protocols.ignore import IgnoreRule
from rehit.protocols.json_text import dumps
from rehit.protocols.remote_content import has_remote_media
from rehit.protocols.text import Assembly, Sampling, TextApi, is_blank
from rehit.protocols.usable import Choice, Expectations, ToolCall
from rehit.protocols.usage import input_tokens

_ARRAY: Final = "stream+array"

_AS_EVENTS = re.compile(r"(\$|%24)?alt=sse")
_STREAM_METHOD = ":streamGenerateContent"
# Older clients ask for numbers in place of names.
_STOPPED, _CUT = ("STOP", 1), ("MAX_TOKENS", 2)
_UNFINISHED = (None, "", 0, "FINISH_REASON_UNSPECIFIED", "CONTINUATION")
_HOSTED_PARTS = frozenset({"executableCode", "codeExecutionResult", "toolCall", "toolResponse"})


class GeminiApi(GoogleApi, TextApi):
    """Gemini's content generation. Its streams have no final event, so each is read until it closes."""

    name = "gemini"
    route = ":generateContent"
    route_pattern = ":(generateContent|streamGenerateContent)"
    framing = streams.GeminiFraming()
    prompt_field = "contents"
    system_field = "systemInstruction"
    usage_field = "usageMetadata"
    version_field = "modelVersion"
    embeddings_api = "gemini-embeddings"
    harmless = frozenset()
    shapers: ClassVar[dict[str, Any]] = {}

    def recognises(self, body: dict[str, Any]) -> Resemblance:
        return Resemblance.DISTINCT if "contents" in body else Resemblance.NONE

    def plain_target(self, path: str, query_string: str) -> tuple[str, str]:
        kept = (field for field in query_string.split("&") if not _AS_EVENTS.fullmatch(field))
        return path.replace(_STREAM_METHOD, self.route), "&".join(kept)

    def parse(
        self,
        body: bytes,
        headers: Mapping[str, str],
        ignore: Sequence[IgnoreRule] = (),
        path: str = "",
        query_string: str = "",
    ) -> ParsedRequest | None:
        query = super().parse(body, headers, ignore, path)
        if query is not None and any(map(_AS_EVENTS.fullmatch, query_string.split("&"))):
            query.stream, query.form = True, STREAM
        return query

    def read(self, query: ParsedRequest, content_type: str, body: bytes) -> Answer | Unstorable:
        answer = super().read(query, content_type, body)
        if isinstance(answer, Unstorable) or answer.form == PLAIN:
            return answer
        if streams.is_array(body):
            return replace(answer, form=_ARRAY, content_type=content_type or JSON_TYPE)
        return replace(answer, form=STREAM)

    def usage(self, counts: Any) -> Usage | None:
        return gemini_usage(counts)

    def is_relayed(self, query: ParsedRequest, content_type: str) -> bool:
        return query.stream or self.is_stream(content_type)

    def expiry(self, answer: Answer, now: float) -> float:
        """A model can deliver the media that it makes as a link."""
        if b'"fileUri"' not in answer.body:
            return math.inf
        parts = [part for one in self._assembled(answer).reply["candidates"] for part in _parts(one)]
        links = filter(None, (field_at(part, "fileData.fileUri") for part in parts))
        return min((usable_until(str(link), now) for link in links), default=math.inf)

    def has_remote_content(self, query: ParsedRequest) -> bool:
        return has_remote_media(
            [query.canonical.get(name) for name in (self.prompt_field, self.system_field)]
        )

    def sampling(self, query: ParsedRequest) -> Sampling:
        return Sampling(*map(request.config_of(query.body).get, ("temperature", "topP", "topK", "seed")))

    def asks_for_sample(self, query: ParsedRequest, by_default: bool) -> bool:
        draws = "IMAGE" in _modalities(query) or (not _modalities(query) and "-image" in query.model)
        return super().asks_for_sample(query, by_default or draws)

    def question_body(self, model: str, question: str) -> dict[str, Any]:
        return {"contents": [self._turn("user", question)]}

    def conversation(self, query: ParsedRequest) -> Conversation:
        config, conversation = request.config_of(query.body), super().conversation(query)
        is_free_text = config.get("responseMimeType") in (None, "text/plain") and not config.get(
            "responseFormat"
        )
        makes_media = bool(_modalities(query) - {"TEXT"}) or "-image" in query.model
        return replace(
            conversation,
            # A screening template must see each new question, so no other question's answer may stand in.
            question="" if "modelArmorConfig" in query.canonical else conversation.question,
            has_schema=not is_free_text,
            has_media=conversation.has_media or makes_media,
            num_choices=_num_candidates(query.body),
        )

    def _has_shape(self, fields: dict[str, Any]) -> bool:
        return type(fields.get("contents")) in (list, dict)

    def _asks_for_stream(self, fields: dict[str, Any], path: str) -> Any:
        return _STREAM_METHOD in path

    def _form(self, fields: dict[str, Any], stream: bool) -> str:
        return _ARRAY if stream else PLAIN

    def _canonical(self, fields: dict[str, Any]) -> dict[str, Any]:
        return request.canonical(fields)

    def _turn(self, role: str, text: str) -> dict[str, Any]:
        return {"role": "model" if role == "assistant" else role, "parts": [{"text": text}]}

    def _labelled_turns(self, fields: dict[str, Any]) -> Iterable[tuple[str, Any]]:
        if fields.get(self.system_field) is not None:
            system = fields[self.system_field]
            yield (
                self.system_field,
                request.as_message(system if type(system) is dict else {"parts": system}, "system"),
            )
        for index, turn in enumerate(fields.get("contents", ())):
            yield f"contents[{index}]", request.as_message(turn)

    def _bypass(self, fields: dict[str, Any], model: str) -> Reason | None:
        return request.bypass_reason(fields)

    def _assemble(self, events: Events, request: dict[str, Any]) -> Assembly:
        return streams.fold(events, _num_candidates(request))

    def _fault(self, reply: dict[str, Any]) -> Reason | None:
        if streams.is_blocked(reply):
            return Reason.UNUSABLE
        for candidate in reply["candidates"]:
            parts, reason = _parts(candidate), candidate.get("finishReason")
            if reason in _UNFINISHED:
                return Reason.UNFINISHED
            if reason not in (*_STOPPED, *_CUT):  # a filter, or a call that the model got wrong
                return Reason.UNUSABLE
            is_grounded = candidate.get("groundingMetadata") or candidate.get("urlContextMetadata")
            if is_grounded or any(_HOSTED_PARTS & part.keys() for part in parts):
                return Reason.HOSTED_TOOL
            if not any(map(_has_substance, parts)):
                return Reason.EMPTY
        return None if reply["candidates"] else Reason.EMPTY

    def _convert(self, query: ParsedRequest, answer: Answer) -> tuple[str, bytes] | None:
        converted = super()._convert(query, answer)
        return (JSON_TYPE, converted[1]) if converted and query.form == _ARRAY else converted

    def _stream(self, reply: dict[str, Any], form: str) -> list[bytes] | None:
        """One chunk can hold a whole reply."""
        return [dumps([reply]) if form == _ARRAY else sse.event(reply)]

    def _expectations(self, fields: dict[str, Any]) -> Expectations:
        return request.expectations(fields)

    def _choices(self, reply: dict[str, Any]) -> list[Choice]:
        return [_choice(candidate) for candidate in reply["candidates"]]

    def _reply(
        self, query: ParsedRequest, name: str, text: str, created: int, usage: Usage
    ) -> dict[str, Any]:
        return {
            "candidates": [{"content": self._turn("assistant", text), "finishReason": "STOP", "index": 0}],
            "usageMetadata": {
                "promptTokenCount": input_tokens(usage),
                "candidatesTokenCount": usage.output,
                "totalTokenCount": usage.total,
            },
            "modelVersion": query.model,
            "responseId": name,
        }


def _modalities(query: ParsedRequest) -> set[str]:
    return {str(kind).upper() for kind in listed(request.config_of(query.body).get("responseModalities"))}


def _num_candidates(body: dict[str, Any]) -> int:
    count = request.config_of(body).get("candidateCount")
    return count if type(count) is int and count > 0 else 1


def _parts(candidate: dict[str, Any]) -> list[dict[str, Any]]:
    return field_at(candidate, "content.parts") or []


def _has_substance(part: dict[str, Any]) -> bool:
    if part.get("thought"):
        return False
    return not is_blank(part["text"]) if "text" in part else bool(part.keys() - {"thoughtSignature"})


def _choice(candidate: dict[str, Any]) -> Choice:
    parts = [part for part in _parts(candidate) if not part.get("thought")]
    # Arguments that came in pieces are not put together, so such a call counts as having none.
    calls = [part["functionCall"] for part in parts if field_at(part, "functionCall.name")]
    return Choice(
        text="".join(part.get("text") or "" for part in parts),
        calls=[ToolCall(call["name"], call.get("args") or {}) for call in calls],
        is_cut=candidate["finishReason"] in _CUT,
    )
