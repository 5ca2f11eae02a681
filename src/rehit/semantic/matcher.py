"""Connects the semantic cache to the pipeline."""

import asyncio
import logging
from collections.abc import Mapping

import msgspec

from rehit.core.bounded import BoundedMap
from rehit.core.prices import Price
from rehit.pipeline.background import Background
from rehit.pipeline.exchange import Call, Upstream
from rehit.pipeline.matcher import Match
from rehit.semantic.faq.pinned import FixedMatch, PinnedMatcher, conversation_of
from rehit.semantic.lookup.hits import HitLog
from rehit.semantic.match import MatchServices, SemanticMatch
from rehit.semantic.options import AUTO_JUDGE, SemanticOptions
from rehit.semantic.questions import is_text, question_of
from rehit.semantic.runner import CacheRunner
from rehit.semantic.stats import ADVICE, outcome_label
from rehit.stores.tiered.store import TieredStore

log = logging.getLogger("rehit")

_DRAIN_SECONDS = 5
_MAX_ROW_VERDICTS = 10_000


class SemanticMatcher(PinnedMatcher):
    """The pipeline's matcher when semantic matching is on: it serves paraphrases and learns from misses."""

    def __init__(
        self, store: TieredStore, options: SemanticOptions, prices: Mapping[str, Price], offline: bool
    ) -> None:
        super().__init__(store, options, prices)
        if offline and options.seed is None:
            options = msgspec.structs.replace(options, seed=0)
        self._is_auto = options.judge == AUTO_JUDGE
        self._runner = CacheRunner(store, options, self._upstream_calls, offline)
        self._services = MatchServices(
            store=store,
            runner=self._runner,
            upstream_calls=self._upstream_calls,
            function=self._function,
            hits=HitLog(store),
            row_verdicts=BoundedMap(_MAX_ROW_VERDICTS),
            background=Background(),
            offline=offline,
        )
        self._has_warned_of_script = False

    @property
    def problem(self) -> str | None:
        return self._runner.problem or self._services.judge_problem

    async def start(self) -> None:
        await super().start()
        await self._runner.start()
        await asyncio.to_thread(self._upstream_calls.prices.price, "any")  # loads the price list

    async def look_up(
        self, call: Call, service: str, key: str, max_error: float | None, upstream: Upstream
    ) -> Match | None:
        conversation = conversation_of(call)
        if conversation is None or not is_text(conversation.question):
            return None
        row = await self._exact_row(call, conversation)
        if row or max_error == 0:
            return row
        question = question_of(call, conversation, service, key, max_error)
        judge = self._models.for_call(call, upstream, conversation) if self._models else None
        if judge:
            question.judge = judge.account
            judge.account.note_look_up()
        match: Match | None = None
        while match is None:
            result = await self._runner.run(lambda cache: cache.look_up(question), call, upstream)
            if result is None or result.asked is None:
                match = FixedMatch(result.detail if result else "embedder-error")
            else:
                match = await SemanticMatch(self._services, call, upstream, judge, question, result).checked()
        self._store.counters.add("semantic_look_ups", outcome=outcome_label(match.detail))
        if question.has_waited:
            self._store.counters.add("semantic_waits")
        if judge and not self._is_auto:  # the request's own model need not be able to judge
            self._services.note_judge_failure(judge.account.failure)
        if match.detail == "unknown-script" and not self._has_warned_of_script:
            self._has_warned_of_script = True
            log.warning("%s", ADVICE[match.detail])
        return match

    async def same_answer(self, call: Call, upstream: Upstream, one: str, other: str) -> bool | None:
        tenant = call.scope.tenant
        if self._is_auto and await self._runner.run(lambda cache: cache.is_canned(tenant), call, upstream):
            return one.split() == other.split()
        return await super().same_answer(call, upstream, one, other)

    async def aclose(self) -> None:
        await self._services.background.drain(_DRAIN_SECONDS)
        self._runner.close()
        await super().aclose()
