"""What the APIs that generate text have in common."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import msgspec
from blake3 import blake3

from rehit.core.entry import Layer
from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.protocols import sse
from rehit.protocols.base import (
    JSON_TYPE,
    PLAIN,
    STREAM,
    Answer,
    Api,
    ParsedRequest,
    SchemaCheck,
    Unstorable,
    field_at,
    is_random,
)
from rehit.protocols.canonical import (
    bypassed,
    canonical_fields,
    identity_headers,
    identity_of,
    is_encoded,
    model_name,
    steering_metadata,
)
from rehit.protocols.conversation import Content, Conversation, Segment, describe, segment
from rehit.protocols.framing import Events, Framing
from rehit.protocols.ignore import IgnoreRule, rules_for, without_fields, without_text
from rehit.protocols.json_text import dumps, load_request, loads
from rehit.protocols.prompt_cache import PromptCache
from rehit.protocols.remote_content import has_remote_parts
from rehit.protocols.transcript import Message, Part, as_json, message_of
from rehit.protocols.usable import Choice, Expectations, schema_checks

# Replies are read without checking their shape first, so a malformed one raises one of these.
MISSHAPEN = (ValueError, TypeError, KeyError, IndexError, AttributeError, RecursionError)

_SCHEMA_FIELDS = frozenset(
    {"response_format", "output_format", "text.format", "output_config.format", "json_schema", "grammar"}
    | {"guided_json", "guided_regex", "guided_choice", "structured_outputs"}
)
_NO_USAGE = Usage()


class Sampling(NamedTuple):
    """A request's sampling settings, as it gave them. None means that the server's default applies."""

    temperature: Any
    top_p: Any
    top_k: Any
    seed: Any


class Assembly(msgspec.Struct):
    """A stream folded into the plain reply that it stands for."""

    reply: dict[str, Any]
    fault: Reason | None = None  # why it must not be stored, where the stream itself shows that
    is_whole: bool = True  # False if the stream held something that `reply` does not


class TextApi(Api):
    """An API that generates text: it reads conversations, and converts between streams and plain replies."""

    layer = Layer.ANSWER
    framing: ClassVar[Framing] = sse.SSE
    harmless: ClassVar[frozenset[str]]  # fields that cannot change the answer, and so stay out of the key
    shapers: ClassVar[Mapping[str, Callable[[Any], Any]]]  # by field, what gives its canonical form
    is_chat: ClassVar[bool] = True  # False if the model continues a text, and does not answer turns
    sampling_fields: ClassVar[tuple[str, str, str, str]] = ("temperature", "top_p", "top_k", "seed")
    tools_field: ClassVar[str] = "tools"
    usage_field: ClassVar[str] = "usage"  # empty if the counts are fields of the reply itself
    version_field: ClassVar[str] = "model"
    prompt_cache: ClassVar[PromptCache | None] = None
    embeddings_api: ClassVar[str] = "embeddings"  # the name of the API that embeds text on the same server

    def _parse(
        self, body: bytes, headers: Mapping[str, str], ignore: Sequence[IgnoreRule], path: str
    ) -> ParsedRequest | None:
        if "content-encoding" in headers and is_encoded(headers):
            return bypassed(Reason.ENCODED)
        fields, is_exact = load_request(body)
        if type(fields) is not dict or not self._has_shape(fields):
            return None
        model, stream = model_name(fields.get("model")), self._asks_for_stream(fields, path)
        canonical = self._canonical(fields)
        if ignore:
            canonical = self._ignoring(canonical, rules_for(ignore, model or self.model_in(path)))
        keyed_headers = identity_headers(headers)
        is_usual = is_exact and (stream is None or type(stream) is bool)
        return ParsedRequest(
            body=fields,
            model=model,
            identity=identity_of(keyed_headers, canonical),
            form=self._form(fields, bool(stream)),
            stream=bool(stream),
            bypass=self._bypass(fields, model or self.model_in(path)) if is_usual else Reason.UNUSUAL,
            canonical=canonical,
            headers=keyed_headers,
            echo=self._echo(fields),
        )

    def read(self, query: ParsedRequest, content_type: str, body: bytes) -> Answer | Unstorable:
        says_stream = self.framing.is_stream(content_type)
        is_stream = (says_stream or query.stream) and self.framing.could_be_stream(body)
        try:
            if is_stream:
                events = self.framing.events(body)
                if not events and not says_stream:
                    return Unstorable(Reason.MALFORMED)
                assembly = self._assemble(events, query.body)
                reply, fault = assembly.reply, assembly.fault
                if not fault and not self.framing.ends_cleanly(body):
                    fault = Reason.UNFINISHED
            else:
                reply, fault = loads(body), None
            usage = self.usage(reply.get(self.usage_field) if self.usage_field else reply)
            fault = fault or (Reason.ERROR if reply.get("error") else self._fault(reply))
        except MISSHAPEN:
            return Unstorable(Reason.MALFORMED)
        if fault:
            return Unstorable(fault, usage)
        if is_stream != says_stream:
            content_type = self.framing.content_type if is_stream else JSON_TYPE
        return Answer(
            body=body,
            content_type=content_type or JSON_TYPE,
            form=query.form if is_stream == query.stream else self._form(query.body, is_stream),
            usage=usage,
            version=model_name(reply.get(self.version_field)),
            echo=query.echo,
            reply=reply,
        )

    def render(self, query: ParsedRequest, answer: Answer) -> tuple[str, bytes] | None:
        try:
            rendered = (
                (answer.content_type, answer.body)
                if query.form == answer.form
                else self._convert(query, answer)
            )
            if rendered and self.echo_fields and query.echo != answer.echo:
                return rendered[0], self._with_own_fields(query, rendered[1])
        except MISSHAPEN:
            return None
        return rendered

    def asks_for_sample(self, query: ParsedRequest, by_default: bool) -> bool:
        sampling = self.sampling(query)
        return is_random(sampling.temperature, sampling.seed, by_default)

    def has_remote_content(self, query: ParsedRequest) -> bool:
        return has_remote_parts(query.body.get(self.prompt_field))

    def schema_checks(self, query: ParsedRequest, answer: Answer) -> list[SchemaCheck] | None:
        try:
            choices = self._choices(answer.reply or self._assembled(answer).reply)
            return schema_checks(self._expectations(query.body), choices)
        except MISSHAPEN:
            return None

    @property
    def needs_breakpoints(self) -> bool:
        """Whether the provider caches a prompt only where the request marks it."""
        return self.prompt_cache is not None and not self.prompt_cache.rules.marks_the_end

    def sampling(self, query: ParsedRequest) -> Sampling:
        return Sampling(*(field_at(query.body, name) for name in self.sampling_fields))

    def question_body(self, model: str, question: str) -> dict[str, Any]:
        """The body of a request that asks one question, for a short answer.

        It sets no temperature or token limit: reasoning models refuse the first, and run out of the second.
        """
        return {"model": model, self.prompt_field: [self._turn("user", question)]}

    def question_target(self, path: str, query_string: str, model: str) -> tuple[str, str]:
        """Where `question_body` goes, given the path and query of a caller's own request."""
        path, query_string = self.plain_target(path, query_string)
        return self.with_model(path, model), query_string

    def follow_up_body(self, query: ParsedRequest, answer: str, question: str) -> dict[str, Any]:
        """The request that a client would send next, after getting `answer`. Only for chat APIs."""
        turns = query.body[self.prompt_field]
        turns = turns if isinstance(turns, list) else [self._turn("user", turns)]
        turns = [*turns, self._turn("assistant", answer), self._turn("user", question)]
        return query.body | {self.prompt_field: turns}

    def conversation(self, query: ParsedRequest) -> Conversation:
        """The request as a conversation, without what ignore rules leave out."""
        fields = query.canonical
        rest = {name: fields[name] for name in fields if name not in (self.prompt_field, self.system_field)}
        turns = [turn for _, turn in self._labelled_turns(fields)]
        return describe(query.headers, rest, turns, _has_schema(fields))

    def prefix(self, query: ParsedRequest) -> list[Segment]:
        """The prompt that the upstream gets, in the order in which a model reads it."""
        fields = self._canonical(query.body)
        tools = fields.get(self.tools_field) or fields.get("functions")
        segments = [Segment("tools", "tools", dumps(tools).decode())] if tools else []
        return segments + [segment(label, turn) for label, turn in self._labelled_turns(fields)]

    def transcript(self, query: ParsedRequest) -> list[Message]:
        """The prompt for a person to read, beginning with the tools that it offers."""
        fields = self._canonical(query.body)
        tools = fields.get(self.tools_field) or fields.get("functions")
        messages = [Message("tools", [Part("data", as_json(tools))])] if tools else []
        return messages + [message_of(turn) for _, turn in self._labelled_turns(fields)]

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

    def compose(
        self, query: ParsedRequest, text: str, created: float = 0.0, usage: Usage = _NO_USAGE
    ) -> Answer:
        """A plain answer that says `text`. `render` gives it any form."""
        name = blake3(dumps((query.model, text, created))).hexdigest(12)
        reply = self._reply(query, name, text, int(created), usage)
        return Answer(
            body=dumps(reply),
            content_type=JSON_TYPE,
            form=PLAIN,
            usage=usage,
            version=query.model,
            is_checked=True,
        )

    def _asks_for_stream(self, fields: dict[str, Any], path: str) -> Any:
        """True, False or None. Any other value makes the request bypass the cache."""
        return fields.get("stream")

    def _echo(self, fields: dict[str, Any]) -> str:
        echoed = {name: fields[name] for name in self.echo_fields if fields.get(name)}
        return blake3(dumps(echoed)).hexdigest(16) if echoed else ""

    def _with_own_fields(self, query: ParsedRequest, body: bytes) -> bytes:
        """A rendered reply with this request's `echo_fields` in place of the first caller's."""
        raise NotImplementedError

    def _turn(self, role: str, text: str) -> dict[str, Any]:
        return {"role": role, "content": text}

    def _canonical(self, fields: dict[str, Any]) -> dict[str, Any]:
        canonical = canonical_fields(fields, self.harmless, self.shapers)
        if "metadata" in self.harmless and (steering := steering_metadata(fields.get("metadata"))):
            canonical["metadata"] = steering
        return canonical

    def _ignoring(self, fields: dict[str, Any], rules: Sequence[IgnoreRule]) -> dict[str, Any]:
        fields = dict(without_fields(fields, rules))
        if self.system_field in fields:
            fields[self.system_field] = without_text(fields[self.system_field], "system", rules)
        turns = fields.get(self.prompt_field)
        if isinstance(turns, list):
            fields[self.prompt_field] = [_turn_ignoring(turn, rules) for turn in turns]
        elif isinstance(turns, str):
            fields[self.prompt_field] = without_text(turns, "user", rules)
        return fields

    def _labelled_turns(self, fields: dict[str, Any]) -> Iterable[tuple[str, Any]]:
        if self.system_field and fields.get(self.system_field) is not None:
            yield self.system_field, {"content": fields[self.system_field], "role": "system"}
        turns = fields.get(self.prompt_field)
        if isinstance(turns, list):
            yield from ((f"{self.prompt_field}[{index}]", turn) for index, turn in enumerate(turns))
        elif turns is not None:
            yield self.prompt_field, {"content": turns, "role": "user"}

    def _form(self, fields: dict[str, Any], stream: bool) -> str:
        return STREAM if stream else PLAIN

    def _assembled(self, answer: Answer) -> Assembly:
        if answer.form.startswith(STREAM):
            return self._assemble(self.framing.events(answer.body), {})
        return Assembly(loads(answer.body))

    def _convert(self, query: ParsedRequest, answer: Answer) -> tuple[str, bytes] | None:
        assembly = self._assembled(answer)
        if not assembly.is_whole:
            return None
        if query.stream:
            events = self._stream(assembly.reply, query.form)
            return None if events is None else (self.framing.content_type, b"".join(events))
        # Clients assume that a plain reply has a usage, so a stream without one cannot become one.
        return None if answer.usage is None else (JSON_TYPE, dumps(assembly.reply))

    def _has_shape(self, fields: dict[str, Any]) -> bool:
        return type(fields.get(self.prompt_field)) is list

    @abstractmethod
    def _bypass(self, fields: dict[str, Any], model: str) -> Reason | None:
        """Why the request must not be cached; None if it may be."""

    @abstractmethod
    def _assemble(self, events: Events, request: dict[str, Any]) -> Assembly:
        """Folds a stream into the plain reply."""

    @abstractmethod
    def _fault(self, reply: dict[str, Any]) -> Reason | None:
        """Why a plain reply must not be stored; None if it may be."""

    @abstractmethod
    def _stream(self, reply: dict[str, Any], form: str) -> list[bytes] | None:
        """The events that say what the plain reply says; None if they cannot."""

    @abstractmethod
    def _expectations(self, fields: dict[str, Any]) -> Expectations:
        """What the request with these fields asks of its answer."""

    @abstractmethod
    def _choices(self, reply: dict[str, Any]) -> list[Choice]:
        """What each alternative in a plain reply holds."""

    def _content(self, reply: dict[str, Any]) -> Content:
        choices = self._choices(reply)
        calls = [call for choice in choices for call in choice.calls]
        return Content(
            text="\n".join(choice.text for choice in choices),
            calls=tuple(
                f"{name}({given if type(given) is str else dumps(given).decode()})" for name, given in calls
            ),
            refused=any(choice.is_refused for choice in choices),
            num_choices=len(choices),
        )

    @abstractmethod
    def _reply(
        self, query: ParsedRequest, name: str, text: str, created: int, usage: Usage
    ) -> dict[str, Any]:
        """A plain reply that says `text`. Its id is made from `name`."""


def is_blank(text: Any) -> bool:
    return not text or (type(text) is str and text.isspace())


def only_client_tools(owner: dict[str, Any], runs_on_client: Callable[[Any], bool]) -> bool:
    tools = owner.get("tools")
    return type(tools) is not list or all(map(runs_on_client, tools))


def _turn_ignoring(turn: Any, rules: Sequence[IgnoreRule]) -> Any:
    if not isinstance(turn, dict):
        return without_text(turn, "user", rules)
    if "parts" in turn:
        return without_text(turn, "assistant" if turn.get("role") == "model" else "user", rules)
    name, role = ("content", turn["role"]) if "role" in turn else ("output", "tool")
    return turn | {name: without_text(turn[name], role, rules)} if name in turn else turn


def _has_schema(fields: dict[str, Any]) -> bool:
    return any(field_at(fields, name) not in (None, {"type": "text"}) for name in _SCHEMA_FIELDS)
