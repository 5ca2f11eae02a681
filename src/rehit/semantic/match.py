"""One look-up's life after the search: the judge's check, the hit, and what a miss teaches."""

import logging
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from rehit.core.bounded import BoundedMap
from rehit.core.entry import Entry
from rehit.pipeline.background import Background
from rehit.pipeline.exchange import Call, Upstream
from rehit.pipeline.reply.answers import stored_answer
from rehit.protocols.base import Answer
from rehit.protocols.text import TextApi
from rehit.semantic.faq.pinned import pinned_answer
from rehit.semantic.guards.echoes import is_for_another
from rehit.semantic.judging.function import FunctionJudge, agrees
from rehit.semantic.judging.model import ModelJudge
from rehit.semantic.lookup.cache import SemanticCache
from rehit.semantic.lookup.hits import Hit, HitLog
from rehit.semantic.questions import LookupResult, UpstreamAnswer, UserQuestion
from rehit.semantic.records import digest_of, name_of
from rehit.semantic.runner import CacheRunner
from rehit.semantic.upstream_calls import UpstreamCalls
from rehit.stores.tiered.store import TieredStore

log = logging.getLogger("rehit")

Result = TypeVar("Result")

_MIN_WAIT_SECONDS, _MAX_WAIT_SECONDS = 5.0, 20.0  # between these, a check may take as long as its answer took
_ROW_WAIT_SECONDS = 10.0
_SURPRISING_RISK = 0.25
_MAX_COMPARING = 200  # with more verdicts pending than this, a judge function counts as failing


@dataclass
class MatchServices:
    """What all the matches of one matcher share."""

    store: TieredStore
    runner: CacheRunner
    upstream_calls: UpstreamCalls
    function: FunctionJudge | None
    hits: HitLog
    row_verdicts: BoundedMap[str, bool]  # the judge model's verdicts on pinned rows, by a hash of the pair
    background: Background
    offline: bool
    num_comparing: int = 0
    judge_problem: str | None = None

    def note_judge_failure(self, cause: str) -> None:
        self.judge_problem = f"Caching exactly only, since the judge failed: {cause}" if cause else None


@dataclass
class SemanticMatch:
    """One look-up's result. The pipeline reports back through it when it serves or gets an answer."""

    _services: MatchServices
    _call: Call
    _upstream: Upstream
    _judge: ModelJudge | None
    _question: UserQuestion
    _result: LookupResult

    def __post_init__(self) -> None:
        result, api, query = self._result, self._call.api, self._call.query
        assert isinstance(api, TextApi) and query is not None and result.asked is not None
        self._api, self._asked = api, result.asked
        self.detail, self.similarity = result.detail, result.similarity
        self.entry = result.entry if result.is_hit else None
        self.answer: Answer | None = None
        self.audit_behind = result.is_hit and result.is_audit and result.evidence is None
        self._text = ""  # the candidate's answer
        self._verdict: bool | None = None
        if result.entry is None:
            return
        answer = stored_answer(result.entry) if result.matched else pinned_answer(self._call, result.entry)
        self._text = (answer and api.answer_text(answer)) or ""
        self.answer = answer if result.is_hit else None
        if result.matched is None:
            return
        if digest_of(self._text) != result.matched.digest:  # a refresh has replaced the answer since
            result.matched.fresh_until = 0.0
            self._withdraw("absent")
        elif is_for_another(self._asked.with_earlier, result.own_question, self._text):
            self._withdraw("guarded")
        elif self.answer is not None and api.render(query, self.answer) is None:
            self._withdraw("form")  # no verdict could make it a hit, so none is paid for

    async def checked(self) -> "SemanticMatch | None":
        """Asks the judge model if the hit needs it. None means that a pinned row failed: look up again."""
        result, judge = self._result, self._judge
        if not result.check_first or judge is None or self.entry is None or self.answer is None:
            return self
        if result.matched is None:
            if await self._row_passes(judge):
                return self
            self._question.rejected_rows.append(self.entry.key)
            return None
        self._question.has_waited = True
        judge.account.note_answer(judge.cost_of_answer(self.answer.usage, self._text))
        seconds = min(max(self.entry.seconds, _MIN_WAIT_SECONDS), _MAX_WAIT_SECONDS)
        self._verdict = await judge.ask(self._question.text, self._text, seconds)
        if self._verdict is None:
            self._withdraw("judge-error")
        elif not self._verdict:
            self.answer, self.entry, self.detail = None, None, "rejected"
            if result.zone == "check":  # it would not have been served unchecked, so it is no audit
                self._asked.role = "miss"
        elif (await self._services.store.aget_many([self.entry.key])) == [None]:  # purged during the check
            self._withdraw("absent")
        elif self._question.scope.may_store:
            await self._run(lambda cache: cache.recorder.record_route(self._question, result))
            await self._in_background(self._try_decoy(judge))
        return self

    def served(self) -> None:
        services, question, result, scope = self._services, self._question, self._result, self._question.scope
        assert self.entry is not None and self.answer is not None and services.runner.cache is not None
        if result.matched is not None:
            services.upstream_calls.count("saved", question.model, self.answer.usage)
            if self._judge is not None and result.evidence is not None:
                self._judge.account.earn(self._judge.cost_of_answer(self.answer.usage, self._text))
        if not scope.may_store:
            return
        if result.matched is not None:
            services.runner.cache.auditor.note_hit(self._asked, result.matched)
        hit = Hit(
            time=question.began_at,
            tenant=scope.tenant,
            namespace=scope.namespace,
            model=question.model,
            key=self.entry.key,
            question=question.text,
            matched=result.matched_text,
            similarity=result.similarity or 0.0,
            detail=result.detail,
        )
        services.background.start(services.hits.note(hit, self._asked, scope, self.entry))

    async def learn(self, answer: Answer, entry: Entry | None) -> None:
        question, result = self._question, self._result
        if result.is_audit and result.evidence is None:
            self._services.upstream_calls.count("audit", question.model, answer.usage)
        content = self._api.content(answer)
        if content is None or result.detail == "pinned":
            return
        text = "\n".join((content.text, *content.calls))
        fresh = UpstreamAnswer(text=text, entry=entry, may_serve=not content.calls and not content.refused)
        if self._judge is not None:
            self._judge.account.note_answer(self._judge.cost_of_answer(answer.usage, text))
        groups = await self._run(lambda cache: cache.recorder.record_answer(question, result, fresh))
        if groups:
            await self._in_background(self._compare(fresh, groups))
        elif (
            self._judge
            and result.is_for_model
            and result.matched
            and result.matched.digest != digest_of(text)
        ):
            await self._in_background(self._label(self._judge, fresh, result.matched.key))

    def _withdraw(self, detail: str) -> None:
        """Turns the look-up into a plain miss, from which the judge's model learns nothing."""
        self.answer, self.entry, self.detail, self.audit_behind = None, None, detail, False
        self._result.matched, self._asked.role, self._asked.weight = None, "miss", 1

    async def _row_passes(self, judge: ModelJudge) -> bool:
        """A pinned row is there for its wording and not to save money, so its check need not pay."""
        question, verdicts = self._question, self._services.row_verdicts
        key = name_of(question.context, question.text, self._text)
        verdict = verdicts.get(key)
        if verdict is None and question.may_call and judge.account.is_working and judge.account.is_trusted:
            question.has_waited = True
            verdict = await judge.ask(question.text, self._text, _ROW_WAIT_SECONDS, must_pay=False)
            if verdict is not None and question.scope.may_store:
                verdicts[key] = verdict
        return bool(verdict)

    async def _label(self, judge: ModelJudge, fresh: UpstreamAnswer, matched_key: str) -> None:
        """Settles whether the candidate was right, now that the upstream has answered the question too.

        A judge rejects some right answers, more often than a budget allows wrong ones. So a surprising no
        gets a second opinion: if the fresh answer answers the stored question, the two are the same question.
        """
        question, result, verdict = self._question, self._result, self._verdict
        if verdict is None and judge.account.is_working:
            verdict = await judge.ask(question.text, self._text)
        if verdict is None:
            return
        if not verdict and result.risk < _SURPRISING_RISK and fresh.may_serve:
            verdict = await judge.ask(result.own_question, fresh.text)
        same_as = matched_key if verdict else ""
        await self._run(lambda cache: cache.recorder.record_verdict(question, result, fresh.entry, same_as))
        await self._try_decoy(judge)

    async def _try_decoy(self, judge: ModelJudge) -> None:
        if (decoy := self._result.decoy) is not None and judge.account.wants_decoy:
            for text in (await self._texts([decoy.answer_key])).values():
                if (verdict := await judge.ask(self._question.text, text)) is not None:
                    judge.account.note_decoy(verdict)

    async def _compare(self, fresh: UpstreamAnswer, groups: list[list[str]]) -> None:
        """Has the judge function find a stored answer that says the same as the fresh one."""
        services, question = self._services, self._question
        services.num_comparing += 1
        try:
            if services.num_comparing > _MAX_COMPARING:
                raise TimeoutError("it cannot keep up")
            same_as = await self._first_agreeing(fresh.text, groups)
        except Exception as error:
            cause = str(error) or type(error).__name__
            if services.judge_problem is None:
                log.warning("The judge failed: %s", cause)
            services.note_judge_failure(cause)
            await self._run(lambda cache: cache.recorder.judge_failed(question.scope.tenant))
            return
        finally:
            services.num_comparing -= 1
        services.note_judge_failure("")
        await self._run(
            lambda cache: cache.recorder.record_verdict(question, self._result, fresh.entry, same_as)
        )

    async def _first_agreeing(self, text: str, groups: list[list[str]]) -> str:
        """Returns the key of a stored answer that says the same as the text, or an empty string."""
        function = self._services.function
        assert function is not None

        async def is_same(stored: str) -> bool:
            self._services.store.counters.add("semantic_judge_calls")
            return await function.is_same(self._question.text, stored, text)

        for keys in groups:
            texts = await self._texts(keys)
            if (place := await agrees(is_same, list(texts.values()))) is not None:
                return list(texts)[place]
        return ""

    async def _texts(self, keys: list[str]) -> dict[str, str]:
        answers = {
            entry.key: stored_answer(entry) for entry in await self._services.store.aget_many(keys) if entry
        }
        return {
            key: text for key, answer in answers.items() if answer and (text := self._api.answer_text(answer))
        }

    async def _run(self, work: Callable[[SemanticCache], Result]) -> Result | None:
        return await self._services.runner.run(work, self._call, self._upstream)

    async def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        if self._services.offline:
            await work
        else:
            self._services.background.start(work)
