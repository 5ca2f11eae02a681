"""What the APIs that generate text have in common."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import msgspec
from blake3 import blake3

from rehit.core.entry import Layer
from rehit.core.prices import Usage
from rehit.protocols import sse
from rehit.protocols.base import JSON_TYPE, PLAIN, STREAM, STREAM_TYPE, Answer, Api, Query, Unfit
from rehit.protocols.canonical import (
    bypassed,
    canonical_fields,
    identity_headers,
    identity_of,
    is_encoded,
    model_name,
)
from rehit.protocols.conversation import Content, Conversation, Segment, describe, segment
from rehit.protocols.errors import openai_error
from rehit.protocols.ignore import IgnoreRule, rules_for, without_fields, without_text
from rehit.protocols.json_text import dumps, load_request, loads
from rehit.protocols.usage import openai_usage

# Replies are read as if they had the documented shape. One that has not ends in one of these.
MISSHAPEN = (ValueError, TypeError, KeyError, IndexError, AttributeError, RecursionError)

OPENAI_HARMLESS = frozenset(
    {"stream", "user", "safety_identifier", "metadata", "store", "service_tier"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
)

_SCHEMA_FIELDS = (
    "guided_json",
    "guided_regex",
    "guided_choice",
    "structured_outputs",
    "json_schema",
    "grammar",
)
_NO_USAGE = Usage()

Events = list[tuple[bytes, bytes]]


class Assembly(msgspec.Struct):
    """A stream folded into the plain reply that it stands for."""

    reply: dict[str, Any]
    fault: str = ""  # the Unfit reason, where the stream itself gives one
    is_whole: bool = True  # False if the stream held something that `reply` does not


class TextApi(Api):
    layer = Layer.ANSWER
    turns_field: ClassVar[str]
    system_field: ClassVar[str] = ""
    harmless: ClassVar[frozenset[str]]
    shapers: ClassVar[Mapping[str, Callable[[Any], Any]]]

    def parse(
        self, body: bytes, headers: Mapping[str, str], ignore: Sequence[IgnoreRule] = ()
    ) -> Query | None:
        if "content-encoding" in headers and is_encoded(headers):
            return bypassed("encoded")
        fields, is_exact = load_request(body)
        if type(fields) is not dict or not self._has_shape(fields):
            return None
        model, stream = model_name(fields.get("model")), fields.get("stream")
        canonical = self._canonical(fields)
        if ignore:
            canonical = self._ignoring(canonical, rules_for(ignore, model))
        keyed_headers = identity_headers(headers)
        is_usual = is_exact and (stream is None or type(stream) is bool)
        return Query(
            body=fields,
            model=model,
            identity=identity_of(keyed_headers, canonical),
            form=self._form(fields, bool(stream)),
            stream=bool(stream),
            bypass=self._bypass(fields, model) if is_usual else "unusual",
            canonical=canonical,
            headers=keyed_headers,
        )

    def read(self, query: Query, content_type: str, body: bytes) -> Answer | Unfit:
        says_stream = "event-stream" in content_type.lower()
        is_stream = (says_stream or query.stream) and not body[:64].lstrip().startswith(b"{")
        try:
            if is_stream:
                events = sse.parse_events(body)
                if not events and not says_stream:
                    return Unfit("malformed")
                assembly = self._assemble(events, query.body)
                reply, fault = assembly.reply, assembly.fault
            else:
                reply, fault = loads(body), ""
            usage = self._usage(reply.get("usage"))
            fault = fault or ("error" if reply.get("error") else self._fault(reply))
        except MISSHAPEN:
            return Unfit("malformed")
        if fault:
            return Unfit(fault, usage)
        if is_stream != says_stream:
            content_type = STREAM_TYPE if is_stream else JSON_TYPE
        return Answer(
            body=body,
            content_type=content_type or JSON_TYPE,
            form=query.form if is_stream == query.stream else self._form(query.body, is_stream),
            usage=usage,
            version=model_name(reply.get("model")),
        )

    def render(self, query: Query, answer: Answer) -> tuple[str, bytes] | None:
        if query.form == answer.form:
            return answer.content_type, answer.body
        try:
            return self._convert(query, answer)
        except MISSHAPEN:
            return None

    def error_body(self, status: int, message: str) -> bytes:
        return openai_error(status, message)

    def conversation(self, query: Query) -> Conversation:
        """The request less what ignore rules leave out."""
        fields = query.canonical
        rest = {name: fields[name] for name in fields if name not in (self.turns_field, self.system_field)}
        turns = [turn for _, turn in self._labelled_turns(fields)]
        return describe(query.headers, rest, turns, _has_schema(fields))

    def prefix(self, query: Query) -> list[Segment]:
        """The prompt that the upstream gets, in the order in which a model reads it."""
        fields = self._canonical(query.body)
        tools = fields.get("tools") or fields.get("functions")
        segments = [Segment("tools", "tools", dumps(tools).decode())] if tools else []
        return segments + [segment(label, turn) for label, turn in self._labelled_turns(fields)]

    def content(self, answer: Answer) -> Content | None:
        """None if the answer cannot be read."""
        try:
            return self._content(self._assembled(answer).reply)
        except MISSHAPEN:
            return None

    def answer_text(self, answer: Answer) -> str | None:
        """None unless the answer is one choice of text, without calls or a refusal."""
        content = self.content(answer)
        if content is None or content.calls or content.refused or content.num_choices != 1:
            return None
        return content.text

    def compose(self, query: Query, text: str, created: float = 0.0, usage: Usage = _NO_USAGE) -> Answer:
        """A plain answer that says `text`. `render` gives it any form."""
        name = blake3(dumps((query.model, text, created))).hexdigest(12)
        reply = self._reply(query, name, text, int(created), usage)
        return Answer(body=dumps(reply), content_type=JSON_TYPE, form=PLAIN, usage=usage, version=query.model)

    def _canonical(self, fields: dict[str, Any]) -> dict[str, Any]:
        return canonical_fields(fields, self.harmless, self.shapers)

    def _ignoring(self, fields: dict[str, Any], rules: Sequence[IgnoreRule]) -> dict[str, Any]:
        fields = dict(without_fields(fields, rules))
        if self.system_field in fields:
            fields[self.system_field] = without_text(fields[self.system_field], "system", rules)
        turns = fields.get(self.turns_field)
        if isinstance(turns, list):
            fields[self.turns_field] = [_turn_ignoring(turn, rules) for turn in turns]
        elif isinstance(turns, str):
            fields[self.turns_field] = without_text(turns, "user", rules)
        return fields

    def _labelled_turns(self, fields: dict[str, Any]) -> Iterable[tuple[str, Any]]:
        if self.system_field and fields.get(self.system_field) is not None:
            yield self.system_field, {"content": fields[self.system_field], "role": "system"}
        turns = fields.get(self.turns_field)
        if isinstance(turns, list):
            yield from ((f"{self.turns_field}[{index}]", turn) for index, turn in enumerate(turns))
        elif turns is not None:
            yield self.turns_field, {"content": turns, "role": "user"}

    def _form(self, fields: dict[str, Any], stream: bool) -> str:
        return STREAM if stream else PLAIN

    def _assembled(self, answer: Answer) -> Assembly:
        if answer.form.startswith(STREAM):
            return self._assemble(sse.parse_events(answer.body), {})
        return Assembly(loads(answer.body))

    def _convert(self, query: Query, answer: Answer) -> tuple[str, bytes] | None:
        assembly = self._assembled(answer)
        if not assembly.is_whole:
            return None
        if query.stream:
            events = self._stream(assembly.reply, query.form)
            return None if events is None else (STREAM_TYPE, b"".join(events))
        # Callers of the plain form read its usage without looking whether it is there.
        return None if answer.usage is None else (JSON_TYPE, dumps(assembly.reply))

    def _usage(self, usage: Any) -> Usage | None:
        return openai_usage(usage)

    @abstractmethod
    def _has_shape(self, fields: dict[str, Any]) -> bool: ...

    @abstractmethod
    def _bypass(self, fields: dict[str, Any], model: str) -> str: ...

    @abstractmethod
    def _assemble(self, events: Events, request: dict[str, Any]) -> Assembly: ...

    @abstractmethod
    def _fault(self, reply: dict[str, Any]) -> str:
        """Why a plain reply must not be stored; empty if it may be."""

    @abstractmethod
    def _stream(self, reply: dict[str, Any], form: str) -> list[bytes] | None:
        """The events that say what the plain reply says; None if they cannot."""

    @abstractmethod
    def _content(self, reply: dict[str, Any]) -> Content: ...

    @abstractmethod
    def _reply(self, query: Query, name: str, text: str, created: int, usage: Usage) -> dict[str, Any]: ...


def is_blank(text: Any) -> bool:
    return not text or (type(text) is str and text.isspace())


def _turn_ignoring(turn: Any, rules: Sequence[IgnoreRule]) -> Any:
    if not isinstance(turn, dict):
        return without_text(turn, "user", rules)
    name, role = ("content", turn["role"]) if "role" in turn else ("output", "tool")
    return turn | {name: without_text(turn[name], role, rules)} if name in turn else turn


def _has_schema(fields: dict[str, Any]) -> bool:
    formats = [fields.get("response_format"), fields.get("output_format")]
    wrappers = (fields.get("text"), fields.get("output_config"))
    formats += [wrapper.get("format") for wrapper in wrappers if isinstance(wrapper, dict)]
    return any(kind not in (None, {"type": "text"}) for kind in formats) or any(
        fields.get(name) is not None for name in _SCHEMA_FIELDS
    )
