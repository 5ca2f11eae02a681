"""The semantic cache behind the pipeline's seam."""

import logging
from collections.abc import Mapping

import msgspec

from rehit.core.entry import Entry
from rehit.core.prices import Price
from rehit.pipeline.background import Background
from rehit.pipeline.exchange import Call, Upstream
from rehit.pipeline.matcher import Match
from rehit.pipeline.reply.answers import stored_answer
from rehit.protocols.base import Answer
from rehit.protocols.text import TextApi
from rehit.semantic.extraction import is_text, question_of
from rehit.semantic.faq.pinned import Outcome, PinnedMatcher, conversation_of, pinned_answer
from rehit.semantic.judging.judges import agrees
from rehit.semantic.judging.local import digest_of
from rehit.semantic.lookup.hits import Hit, HitLog
from rehit.semantic.options import SemanticOptions
from rehit.semantic.questions import Answered, Finding, Question
from rehit.semantic.runner import Runner
from rehit.stores.tiered.store import TieredStore

log = logging.getLogger("rehit")

_DRAIN_SECONDS = 5
_MAX_JUDGING = 200  # verdicts awaited at once; past it the judge counts as failing


class SemanticMatcher(PinnedMatcher):
    def __init__(
        self, store: TieredStore, options: SemanticOptions, prices: Mapping[str, Price], offline: bool
    ) -> None:
        super().__init__(store, options, prices)
        if offline and options.seed is None:
            options = msgspec.structs.replace(options, seed=0)
        self._offline = offline
        self._runner = Runner(store, options, self._helpers, offline)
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
        finding = await self._runner.run(lambda cache: cache.look_up(question), call, upstream)
        if finding is None:
            return Outcome("embedder-error")
        if finding.asked is None:
            return Outcome(finding.detail)
        return _Paraphrase(self, call, upstream, question, finding)

    async def same_answer(self, call: Call, upstream: Upstream, one: str, other: str) -> bool | None:
        if self._judge is not None:
            return await super().same_answer(call, upstream, one, other)
        return await self._runner.run(
            lambda cache: cache.teacher.same_answer(call.scope.tenant, one, other), call, upstream
        )

    async def aclose(self) -> None:
        await self._background.drain(_DRAIN_SECONDS)
        self._runner.close()
        await super().aclose()

    def note_hit(self, question: Question, finding: Finding) -> None:
        entry, scope, cache = finding.entry, question.scope, self._runner.cache
        assert entry is not None and cache is not None
        cache.served(question, finding)
        hit = Hit(
            time=question.began_at,
            tenant=scope.tenant,
            namespace=scope.namespace,
            model=question.model,
            key=entry.key,
            question=question.text,
            matched=finding.matched_text,
            similarity=finding.similarity or 0.0,
            detail=finding.detail,
        )
        if scope.may_store:
            self._background.start(self._hits.note(hit, finding.asked, scope, entry))

    async def learn(self, match: "_Paraphrase", answer: Answer, entry: Entry | None) -> None:
        question, finding, api = match.question, match.finding, match.call.api
        assert isinstance(api, TextApi)
        if finding.is_audit:
            self._helpers.count("audit", question.model, answer.usage)
        content = api.content(answer)
        if content is None or finding.detail == "pinned":
            return
        answered = Answered(
            text="\n".join((content.text, *content.calls)),
            entry=entry,
            may_serve=not content.calls and not content.refused,
            audited=_text_of(api, finding.entry) if finding.is_audit else None,
        )
        rivals = await self._runner.run(
            lambda cache: cache.teacher.learn(question, finding, answered), match.call, match.upstream
        )
        if rivals and self._offline:
            await self._judge_among(match, answered, rivals)
        elif rivals:
            self._background.start(self._judge_among(match, answered, rivals))

    async def _judge_among(self, match: "_Paraphrase", answered: Answered, rivals: list[list[str]]) -> None:
        call, upstream, question, cache = match.call, match.upstream, match.question, self._runner.cache
        assert cache is not None
        self._num_judging += 1
        try:
            if self._num_judging > _MAX_JUDGING:
                raise TimeoutError("it cannot keep up")
            same_as = await self._first_agreeing(match, answered.text, rivals)
        except Exception as error:
            cause = str(error) or type(error).__name__
            if self._judge_problem is None:
                log.warning("The judge failed: %s", cause)
            self._judge_problem = f"Caching exactly only, since the judge failed: {cause}"
            cache.teacher.judge_failed(question.scope.tenant)
            return
        finally:
            self._num_judging -= 1
        self._judge_problem = None
        await self._runner.run(
            lambda _: cache.teacher.settle(question, match.finding, answered.entry, same_as), call, upstream
        )

    async def _first_agreeing(self, match: "_Paraphrase", text: str, rivals: list[list[str]]) -> str:
        """The key of a stored answer that says the same as the text, if any."""
        judge, api = self._judge, match.call.api
        assert judge is not None and isinstance(api, TextApi)

        async def is_same(stored: str) -> bool:
            self._store.counters.add("semantic_judge_calls")
            return await judge(match.call, match.upstream, match.question.text, stored, text)

        for keys in rivals:
            entries = await self._store.aget_many(keys)
            texts = {entry.key: stored for entry in entries if entry and (stored := _text_of(api, entry))}
            if (place := await agrees(is_same, list(texts.values()))) is not None:
                return list(texts)[place]
        return ""


class _Paraphrase:
    def __init__(
        self, matcher: SemanticMatcher, call: Call, upstream: Upstream, question: Question, finding: Finding
    ) -> None:
        self._matcher, self.call, self.upstream = matcher, call, upstream
        self.question, self.finding = question, finding
        self.detail, self.similarity = finding.detail, finding.similarity
        self.entry = finding.entry if finding.is_hit else None
        self.answer: Answer | None = None
        if self.entry is not None:
            self.answer = (
                pinned_answer(call, self.entry) if self.detail == "pinned" else stored_answer(self.entry)
            )
        if self.entry is not None and finding.matched is not None:
            assert isinstance(call.api, TextApi)
            text = call.api.answer_text(self.answer) if self.answer else None
            # A refresh may have replaced the answer since its record was made.
            if text is None or digest_of(text) != finding.matched.digest:
                finding.matched.fresh_until = 0.0
                self.answer, self.entry, self.detail = None, None, "absent"
        self.audit_behind = self.answer is not None and finding.is_audit

    def served(self) -> None:
        self._matcher.note_hit(self.question, self.finding)

    async def learn(self, answer: Answer, entry: Entry | None) -> None:
        await self._matcher.learn(self, answer, entry)


def _text_of(api: TextApi, entry: Entry | None) -> str | None:
    answer = entry and stored_answer(entry)
    return api.answer_text(answer) if answer else None
