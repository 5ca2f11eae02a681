"""Answers a pinned row's exact question, which needs no embedder."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

from rehit.core.entry import Entry
from rehit.core.errors import StoreError
from rehit.core.prices import Price
from rehit.pipeline.exchange import Call, Upstream
from rehit.pipeline.matcher import Match
from rehit.protocols.base import Answer
from rehit.protocols.conversation import Conversation
from rehit.protocols.text import TextApi
from rehit.semantic.faq.rows import ANY, FAQ_PREFIX, FAQ_ROWS, Audience, faq_key, faq_row, tidied
from rehit.semantic.judging.function import FunctionJudge
from rehit.semantic.judging.model import ModelJudges
from rehit.semantic.options import SemanticOptions
from rehit.semantic.upstream_calls import UpstreamCalls
from rehit.stores.base import Change, Lost, Written
from rehit.stores.tiered.store import TieredStore

log = logging.getLogger("rehit")


@dataclass
class FixedMatch:
    """A match whose result is final, so that the matcher has nothing to learn from the upstream."""

    detail: str
    answer: Answer | None = None
    entry: Entry | None = None
    similarity: float | None = None
    audit_behind: bool = False

    def served(self) -> None:
        pass

    async def learn(self, answer: Answer, entry: Entry | None) -> None:
        pass


class PinnedMatcher:
    """Serves pinned rows to their exact questions. This is the matcher when semantic matching is off."""

    def __init__(self, store: TieredStore, options: SemanticOptions, prices: Mapping[str, Price]) -> None:
        self._store = store
        self._upstream_calls = UpstreamCalls(store.counters, prices)
        self._function = FunctionJudge(options.judge) if options.has_judge_function else None
        self._models = (
            ModelJudges(options, self._upstream_calls, store.counters) if options.has_judge_model else None
        )
        self._may_have_rows: bool | None = None  # None until the store has been asked
        self._unsubscribe = store.subscribe(self._on_change)

    @property
    def problem(self) -> str | None:
        return None

    async def start(self) -> None:
        if self._may_have_rows is None:
            self._may_have_rows = False
            with suppress(StoreError):  # a store that recovers sends Lost, which resets the flag
                if await asyncio.to_thread(lambda: any(self._store.scan(FAQ_ROWS))):
                    self._may_have_rows = True

    async def look_up(
        self, call: Call, service: str, key: str, max_error: float | None, upstream: Upstream
    ) -> Match | None:
        if self._may_have_rows is False:
            return None
        conversation = conversation_of(call)
        return await self._exact_row(call, conversation) if conversation else None

    async def same_answer(self, call: Call, upstream: Upstream, one: str, other: str) -> bool | None:
        if one.split() == other.split():
            return True
        conversation = conversation_of(call)
        question = conversation.question if conversation else ""
        if self._models is not None and conversation is not None:
            judge = self._models.for_call(call, upstream, conversation)
            judge.account.note_look_up()
            return await judge.ask(question, one, must_pay=False) if judge.account.is_working else None
        try:
            return await self._function.is_same(question, one, other) if self._function else None
        except Exception as error:
            log.warning("The judge failed: %s", error)
            self._store.counters.add("semantic_failures", part="judge")
            return None

    async def aclose(self) -> None:
        self._unsubscribe()

    async def _exact_row(self, call: Call, conversation: Conversation) -> Match | None:
        await PinnedMatcher.start(self)
        if not self._may_have_rows:
            return None
        keys = [faq_key(audience, conversation.question) for audience in audiences_of(call, conversation)]
        rows = await self._store.aget_many(keys) if keys else ()
        entry = next((entry for entry in rows if faq_row(entry)), None)
        return FixedMatch("pinned", pinned_answer(call, entry), entry) if entry else None

    def _on_change(self, change: Change) -> None:
        if isinstance(change, Written) and change.key.startswith(FAQ_PREFIX):
            self._may_have_rows = True
        elif isinstance(change, Lost):
            self._may_have_rows = None


def conversation_of(call: Call) -> Conversation | None:
    """Returns the conversation if the call asks one question for one answer, outside an agent's loop."""
    if not isinstance(call.api, TextApi) or not call.api.is_chat or call.query is None:
        return None
    conversation = call.api.conversation(call.query)
    is_plain = not conversation.is_agent_turn and conversation.num_choices == 1
    return conversation if is_plain and conversation.question.strip() else None


def audiences_of(call: Call, conversation: Conversation) -> list[Audience]:
    """Returns the audiences whose pinned rows may answer, narrowest first, or none if no fixed text can."""
    if conversation.turns or conversation.has_tools or conversation.has_schema or conversation.has_media:
        return []
    model = call.query.model if call.query else ""
    return list(product((call.scope.tenant, ANY), (model, ANY), (tidied(conversation.system), ANY)))


def pinned_answer(call: Call, row: Entry) -> Answer:
    assert isinstance(call.api, TextApi) and call.query is not None
    return call.api.compose(call.query, row.value.decode(errors="replace"), row.created_at)
