"""What chat and completions share: a list of choices, streamed as chunks that end in [DONE]."""

import re
from abc import abstractmethod
from typing import Any, ClassVar, Final

from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.protocols import sse
from rehit.protocols.base import PLAIN, STREAM, Answer, ParsedRequest, field_at
from rehit.protocols.framing import Events, StreamFilter
from rehit.protocols.json_text import loads
from rehit.protocols.openai.chunks import fold
from rehit.protocols.openai.provider import OpenAiApi
from rehit.protocols.openai.stream_usage import UsageFilter, takes_usage_option
from rehit.protocols.text import Assembly, TextApi
from rehit.protocols.usable import Choice, ToolCall
from rehit.protocols.usage import input_tokens

STREAM_WITH_USAGE: Final = "stream+usage"

_FINISHED = frozenset(
    {"stop", "tool_calls", "function_call", "content_filter", "length", "max_tokens", "model_length"}
    | {"eos", "eos_token", "stop_sequence", "end_turn", "tool_use"}  # other servers' words
)
_FORM_OPTIONS = ("include_usage", "include_obfuscation")
_ON_EVERY_CHUNK = ("id", "object", "created", "model", "service_tier", "system_fingerprint")
_SEARCHING_MODEL = re.compile(r"(^|[-_/])search($|[-_:])|deep-research|:online|(^|/)(sonar|compound)($|[-:])")


class ChoicesApi(OpenAiApi, TextApi):
    """The base of chat and completions, whose replies are lists of choices."""

    reply_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def is_ending(self, tail: bytes) -> bool:
        tail = tail[-256:]
        return b"[DONE]" in tail and any(data.rstrip() == b"[DONE]" for _, data in sse.parse_events(tail))

    def usage_request(
        self, query: ParsedRequest, service: str, query_string: str, is_known_to_comply: bool
    ) -> tuple[dict[str, Any], StreamFilter] | None:
        options = query.body.get("stream_options") or {}
        if query.form != STREAM or query.bypass or type(options) is not dict:
            return None
        if not (is_known_to_comply or takes_usage_option(service, query_string)):
            return None
        return query.body | {"stream_options": options | {"include_usage": True}}, UsageFilter()

    def _assembled(self, answer: Answer) -> Assembly:
        assembly = super()._assembled(answer)
        if answer.withheld:
            assembly.reply["usage"] = loads(answer.withheld)
        return assembly

    def _canonical(self, fields: dict[str, Any]) -> dict[str, Any]:
        canonical = super()._canonical(fields)
        if "stream_options" in canonical:
            options = canonical.pop("stream_options")
            if type(options) is dict:
                options = {name: options[name] for name in sorted(options) if name not in _FORM_OPTIONS}
            if options:
                canonical["stream_options"] = options
        return canonical

    def _form(self, fields: dict[str, Any], stream: bool) -> str:
        if not stream:
            return PLAIN
        return STREAM_WITH_USAGE if _wants_usage(fields) else STREAM

    def _bypass(self, fields: dict[str, Any], model: str) -> Reason | None:
        return Reason.HOSTED_TOOL if is_searching_model(model) else None

    def _assemble(self, events: Events, request: dict[str, Any]) -> Assembly:
        return fold(events, self.reply_kind, self._num_choices(request), _wants_usage(request))

    def _num_choices(self, request: dict[str, Any]) -> int:
        count = request.get("n")
        return count if type(count) is int and count > 0 else 1

    def _fault(self, reply: dict[str, Any]) -> Reason | None:
        choices = reply["choices"]
        if not choices:
            return Reason.EMPTY
        for choice in choices:
            reason = choice.get("finish_reason")
            if reason == "error" or choice.get("error"):
                return Reason.ERROR
            if reason not in _FINISHED:
                return Reason.UNFINISHED
            if field_at(choice, "message.executed_tools"):  # Groq ran a tool of its own
                return Reason.HOSTED_TOOL
            if self._is_empty(choice):
                return Reason.EMPTY
        return None

    def _convert(self, query: ParsedRequest, answer: Answer) -> tuple[str, bytes] | None:
        if query.form == STREAM_WITH_USAGE and answer.usage is None:
            return None
        if query.stream and answer.form != PLAIN:
            return self.framing.content_type, _with_usage_moved(answer, query.form == STREAM_WITH_USAGE)
        return super()._convert(query, answer)

    def _stream(self, reply: dict[str, Any], form: str) -> list[bytes] | None:
        envelope = {name: reply[name] for name in _ON_EVERY_CHUNK if name in reply}
        envelope["object"] = self.chunk_kind
        chunks = []
        for position, choice in enumerate(reply["choices"]):
            pieces = self._pieces({"index": position} | choice)
            if pieces is None:
                return None
            chunks += [envelope | {"choices": [piece]} for piece in pieces]
        chunks[0] |= {name: reply[name] for name in reply if name not in (*envelope, "choices", "usage")}
        if form == STREAM_WITH_USAGE:
            chunks = [chunk | {"usage": None} for chunk in chunks]
            chunks.append(envelope | {"choices": [], "usage": reply["usage"]})
        return [*map(sse.event, chunks), sse.DONE]

    def _envelope(self, query: ParsedRequest, name: str, created: int, usage: Usage) -> dict[str, Any]:
        counts = {
            "prompt_tokens": input_tokens(usage),
            "completion_tokens": usage.output,
            "total_tokens": usage.total,
            "prompt_tokens_details": {"cached_tokens": usage.cache_read},
        }
        return {
            "id": name,
            "object": self.reply_kind,
            "created": created,
            "model": query.model,
            "usage": counts,
        }

    @abstractmethod
    def _is_empty(self, choice: dict[str, Any]) -> bool: ...

    @abstractmethod
    def _pieces(self, choice: dict[str, Any]) -> list[dict[str, Any]] | None:
        """A whole choice as it would be streamed; None if it cannot be."""


def ended_choice(
    choice: dict[str, Any], text: str, calls: list[ToolCall], is_refused: bool = False
) -> Choice:
    reason = choice["finish_reason"]
    return Choice(
        text=text,
        calls=calls,
        is_refused=is_refused or reason == "content_filter",
        is_cut=reason in ("length", "max_tokens"),
        is_out_of_context=reason == "model_length",
    )


def is_searching_model(model: str) -> bool:
    """Models that look things up by themselves."""
    return bool(_SEARCHING_MODEL.search(model))


def _wants_usage(fields: dict[str, Any]) -> bool:
    return bool(field_at(fields, "stream_options.include_usage"))


def _with_usage_moved(answer: Answer, wants_usage: bool) -> bytes:
    """The same chunks, with the usage in one chunk of its own at the end, or nowhere."""
    events: list[bytes] = []
    usage_chunk: dict[str, Any] = {}
    withheld = answer.withheld and loads(answer.withheld)
    for name, data in sse.parse_events(answer.body):
        if name == b"ping" or data.rstrip() == b"[DONE]":
            continue
        chunk = loads(data)
        if usage := chunk.pop("usage", None) or withheld:
            usage_chunk = {n: chunk[n] for n in _ON_EVERY_CHUNK if n in chunk} | {
                "choices": [],
                "usage": usage,
            }
            if not chunk.get("choices") and chunk.keys() <= {*_ON_EVERY_CHUNK, "choices", "obfuscation"}:
                continue
        events.append(sse.event(chunk))
    if wants_usage:
        events.append(sse.event(usage_chunk))
    return b"".join((*events, sse.DONE))
