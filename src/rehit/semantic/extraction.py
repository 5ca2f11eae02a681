"""Extracts the user's question and its context from a call."""

from rehit.pipeline.exchange import Call, header_value
from rehit.protocols.conversation import Conversation
from rehit.semantic.faq.pinned import audiences_of
from rehit.semantic.questions import UserQuestion
from rehit.semantic.records import History, name_of

_MAX_CHAIN = 3  # earlier exchanges; a longer history must match exactly
_MAX_CHAIN_CHARACTERS = 12_000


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
        may_audit="only-if-cached" not in directives and "no-cache" not in directives,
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
    exchanges, texts = len(turns) // 2, [turn.text for turn in turns]
    if not 0 < exchanges <= _MAX_CHAIN or [turn.role for turn in turns] != ["user", "assistant"] * exchanges:
        return None
    if conversation.has_media or sum(map(len, texts)) > _MAX_CHAIN_CHARACTERS:
        return None
    if not all(text.strip() and is_text(text) for text in texts):
        return None
    return History(
        name_of(*where, conversation.settings, str(exchanges)), tuple(texts[::2]), tuple(texts[1::2])
    )
