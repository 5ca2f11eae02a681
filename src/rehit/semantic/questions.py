"""The question that the semantic cache extracts from a call, and the result of looking it up."""

import msgspec

from rehit.core.entry import Entry, Scope
from rehit.pipeline.exchange import Call, header_value
from rehit.protocols.conversation import Conversation
from rehit.semantic.faq.pinned import audiences_of
from rehit.semantic.faq.rows import Audience
from rehit.semantic.judging.account import JudgeAccount
from rehit.semantic.records import Evidence, History, Record, Zone, name_of

_MAX_CHAIN = 3  # earlier exchanges; a longer history must match exactly
_MAX_CHAIN_CHARACTERS = 12_000


class UserQuestion(msgspec.Struct, kw_only=True):
    """The last user message of a call, with all that the semantic cache needs to look it up."""

    text: str
    key: str  # the key of the call's exact entry
    context: str  # a hash of everything else in the request
    scope: Scope
    model: str = ""
    began_at: float = 0.0
    history: History | None = None  # set if the earlier turns may match a reworded history
    audiences: list[Audience] = []  # empty where no pinned row may answer
    max_error: float | None = None
    may_call: bool = True  # whether an audit or a judge's check may go upstream
    judge: JudgeAccount | None = None  # set if there is a judge model
    has_waited: bool = False  # for the judge model
    rejected_rows: list[str] = []  # the keys of pinned rows that the judge has rejected for this question


class LookupResult(msgspec.Struct, kw_only=True):
    detail: str
    asked: Record | None = None  # the question's own record, still without an answer
    entry: Entry | None = None  # what to serve or, in a miss, what an audit or a judge's check is about
    matched: Record | None = None
    matched_text: str = ""
    similarity: float | None = None
    own_question: str = ""  # the question that the entry's answer was written for
    is_for_model: bool = False  # a judge model decides whether the entry is right, should anyone ask
    check_first: bool = False  # it must decide before the entry is served
    evidence: Evidence | None = None
    zone: Zone = "miss"
    risk: float = 0.0  # the predicted chance that it rejects the entry
    decoy: Record | None = None  # an unrelated question, whose answer tests the judge

    @property
    def is_hit(self) -> bool:
        return self.detail in ("semantic", "pinned")

    @property
    def is_audit(self) -> bool:
        return self.asked is not None and self.asked.role != "miss"


class UpstreamAnswer(msgspec.Struct, kw_only=True):
    """What the upstream said to a question."""

    text: str
    entry: Entry | None  # None if it was not stored
    may_serve: bool = True  # False for a tool call or a refusal, which is learned from but never served


def question_of(
    call: Call, conversation: Conversation, service: str, key: str, max_error: float | None
) -> UserQuestion:
    assert call.api is not None and call.query is not None
    where = (call.scope.tenant, call.scope.namespace, service, call.api.name)
    directives = header_value(call.request.headers, b"cache-control").lower()
    return UserQuestion(
        text=conversation.question,
        key=key,
        context=name_of(*where, conversation.context),
        scope=call.scope,
        model=call.query.model,
        began_at=call.began_at,
        history=_chain(conversation, where),
        audiences=audiences_of(call, conversation),
        max_error=max_error,
        may_call="only-if-cached" not in directives and "no-cache" not in directives,
    )


def is_text(text: str) -> bool:
    """Returns False if the text holds a lone surrogate, which JSON can carry but no tokenizer reads."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _chain(conversation: Conversation, where: tuple[str, ...]) -> History | None:
    """Returns the earlier turns, if they are short and plain enough to match a reworded history."""
    turns = conversation.turns
    exchanges, texts = len(turns) // 2, tuple(turn.text for turn in turns)
    if not 0 < exchanges <= _MAX_CHAIN or [turn.role for turn in turns] != ["user", "assistant"] * exchanges:
        return None
    if conversation.has_media or sum(map(len, texts)) > _MAX_CHAIN_CHARACTERS:
        return None
    if not all(text.strip() and is_text(text) for text in texts):
        return None
    return History(name_of(*where, conversation.settings, str(exchanges)), texts[::2], texts[1::2])
