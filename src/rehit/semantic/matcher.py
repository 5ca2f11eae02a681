"""Connects the semantic cache to the pipeline."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from rehit.core.entry import Entry
from rehit.core.prices import Price
from rehit.pipeline.background import Background
from rehit.pipeline.exchange import Call, Upstream
from rehit.pipeline.matcher import Match
from rehit.pipeline.reply.answers import stored_answer
from rehit.protocols.base import Answer
from rehit.protocols.text import TextApi
from rehit.semantic.faq.pinned import FixedMatch, PinnedMatcher, conversation_of, pinned_answer
from rehit.semantic.judging.judges import agrees
from rehit.semantic.judging.local import digest_of
from rehit.semantic.lookup.hits import Hit, HitLog
from rehit.semantic.options import SemanticOptions
from rehit.semantic.questions import LookupResult, UpstreamAnswer, UserQuestion, is_text, question_of
from rehit.semantic.runner import CacheRunner
from rehit.stores.tiered.store import TieredStore

log = logging.getLogger("rehit")

_DRAIN_SECONDS = 5
_MAX_JUDGING = 200  # with more verdicts pending than this, the judge counts as failing


class SemanticMatcher(PinnedMatcher):
    """The pipeline's matcher when semantic matching is on: it serves paraphrases and learns from misses."""

    def __init__(
        self, store: TieredStore, options: SemanticOptions, prices: Mapping[str, Price], offline: bool
    ) -> None:
        super().__init__(store, options, prices)
        if offline and options.seed is None:
            options = msgspec.structs.replace(options, seed=0)
        self._offline = offline
        self._runner = CacheRunner(store, options, self._upstream_calls, offline)
        self._hits = HitLog(store)
        self._background = Background()
        self._num_judging = 0
        self._judge_problem: str | None = None

    @property
    def problem(self) -> str | None:
        return self._runner.problem or self._judge_problem

    async def start(self) -> None:
        await super().start()
        await self._runner.start()

    async def look_up(
        self, call: Call, service: str, key: str, max_error: float | None, upstream: Upstream
    ) -> Match | None:
        conversation = conversation_of(call)
        if conversation is None or not is_text(conversation.question):
            return None
        if row := await self._exact_row(call, conversation):
            return row
        question = question_of(call, conversation, service, key, max_error)
        result = await self._runner.run(lambda cache: cache.look_up(question), call, upstream)
        if result is None:
            return FixedMatch("embedder-error")
        if result.asked is None:
            return FixedMatch(result.detail)
        return _SemanticMatch(self, call, upstream, question, result)

    async def same_answer(self, call: Call, upstream: Upstream, one: str, other: str) -> bool | None:
        if self._judge is not None:
            return await super().same_answer(call, upstream, one, other)
        return await self._runner.run(
            lambda cache: cache.recorder.same_answer(call.scope.tenant, one, other), call, upstream
        )

    async def aclose(self) -> None:
        await self._background.drain(_DRAIN_SECONDS)
        self._runner.close()
        await super().aclose()

    def note_hit(self, question: UserQuestion, result: LookupResult) -> None:
        entry, scope, cache = result.entry, question.scope, self._runner.cache
        assert entry is not None and cache is not None and result.asked is not None
        hit = Hit(
            time=question.began_at,
            tenant=scope.tenant,
            namespace=scope.namespace,
            model=question.model,
            key=entry.key,
            question=question.text,
            matched=result.matched_text,
            similarity=result.similarity or 0.0,
            detail=result.detail,
        )
        if scope.may_store:
            if result.matched is not None:
                cache.auditor.note_hit(result.asked, result.matched)
            self._background.start(self._hits.note(hit, result.asked, scope, entry))

    async def learn(self, match: "_SemanticMatch", reply: Answer, entry: Entry | None) -> None:
        question, result, api = match.question, match.result, match.call.api
        assert isinstance(api, TextApi)
        if result.is_audit:
            self._upstream_calls.count("audit", question.model, reply.usage)
        content = api.content(reply)
        if content is None or result.detail == "pinned":
            return
        answer = UpstreamAnswer(
            text="\n".join((content.text, *content.calls)),
            entry=entry,
            may_serve=not content.calls and not content.refused,
            audited=_text_of(api, result.entry) if result.is_audit else None,
        )
        groups = await self._runner.run(
            lambda cache: cache.recorder.record_answer(question, result, answer), match.call, match.upstream
        )
        if groups and self._offline:
            await self._judge_among(match, answer, groups)
        elif groups:
            self._background.start(self._judge_among(match, answer, groups))

    async def _judge_among(
        self, match: "_SemanticMatch", answer: UpstreamAnswer, groups: list[list[str]]
    ) -> None:
        call, upstream, question, cache = match.call, match.upstream, match.question, self._runner.cache
        assert cache is not None
        self._num_judging += 1
        try:
            if self._num_judging > _MAX_JUDGING:
                raise TimeoutError("it cannot keep up")
            same_as = await self._first_agreeing(match, answer.text, groups)
        except Exception as error:
            cause = str(error) or type(error).__name__
            if self._judge_problem is None:
                log.warning("The judge failed: %s", cause)
            self._judge_problem = f"Caching exactly only, since the judge failed: {cause}"
            cache.recorder.judge_failed(question.scope.tenant)
            return
        finally:
            self._num_judging -= 1
        self._judge_problem = None
        await self._runner.run(
            lambda _: cache.recorder.record_verdict(question, match.result, answer.entry, same_as),
            call,
            upstream,
        )

    async def _first_agreeing(self, match: "_SemanticMatch", text: str, groups: list[list[str]]) -> str:
        """Returns the key of a stored answer that says the same as the text, or an empty string."""
        judge, api = self._judge, match.call.api
        assert judge is not None and isinstance(api, TextApi)

        async def is_same(stored: str) -> bool:
            self._store.counters.add("semantic_judge_calls")
            return await judge(match.call, match.upstream, match.question.text, stored, text)

        for keys in groups:
            entries = await self._store.aget_many(keys)
            texts = {entry.key: stored for entry in entries if entry and (stored := _text_of(api, entry))}
            if (place := await agrees(is_same, list(texts.values()))) is not None:
                return list(texts)[place]
        return ""


@dataclass
class _SemanticMatch:
    """One look-up's result. The pipeline reports back through it when it serves or gets an answer."""

    _matcher: SemanticMatcher
    call: Call
    upstream: Upstream
    question: UserQuestion
    result: LookupResult

    def __post_init__(self) -> None:
        call, result = self.call, self.result
        self.detail, self.similarity = result.detail, result.similarity
        self.entry = result.entry if result.is_hit else None
        self.answer: Answer | None = None
        if self.entry is not None and result.matched is None:
            self.answer = pinned_answer(call, self.entry)
        elif self.entry is not None and result.matched is not None:
            assert isinstance(call.api, TextApi)
            self.answer = stored_answer(self.entry)
            text = call.api.answer_text(self.answer) if self.answer else None
            # A refresh may have replaced the answer since its record was made.
            if text is None or digest_of(text) != result.matched.digest:
                result.matched.fresh_until = 0.0
                self.answer, self.entry, self.detail = None, None, "absent"
        self.audit_behind = self.answer is not None and result.is_audit

    def served(self) -> None:
        self._matcher.note_hit(self.question, self.result)

    async def learn(self, answer: Answer, entry: Entry | None) -> None:
        await self._matcher.learn(self, answer, entry)


def _text_of(api: TextApi, entry: Entry | None) -> str | None:
    answer = entry and stored_answer(entry)
    return api.answer_text(answer) if answer else None
