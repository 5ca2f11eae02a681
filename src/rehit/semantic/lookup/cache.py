"""The semantic cache's look-up."""

import msgspec

from rehit.semantic.embedders.factory import Models
from rehit.semantic.faq.index import FaqIndex, MismatchIndex
from rehit.semantic.faq.rows import ban_key
from rehit.semantic.guards.echoes import is_for_another
from rehit.semantic.learning.answer_recorder import AnswerRecorder
from rehit.semantic.learning.histories import is_same_chain
from rehit.semantic.learning.risk import MIN_LABELS
from rehit.semantic.learning.tenants import Tenant, Tenants
from rehit.semantic.lookup.audits import RETRY_COSINE, Auditor
from rehit.semantic.lookup.selection import Choice, above_threshold, for_the_judge, within_budget
from rehit.semantic.options import AUTO_JUDGE, SemanticOptions
from rehit.semantic.questions import LookupResult, UserQuestion
from rehit.semantic.records import Evidence, History, Record, record_key
from rehit.semantic.vectors import Vectors, normalised, packed
from rehit.stores.changes.follower import Later
from rehit.stores.tiered.store import TieredStore

_CHAIN_COSINE = 0.8
_MAX_REJECTED_ROWS = 2
_MAX_GONE = 3  # a look-up gives up after this many chosen answers turn out to be gone


class SemanticCache:
    """Finds the pinned row or stored answer for a paraphrase. Calls block, so run them off the event loop."""

    def __init__(
        self,
        store: TieredStore,
        options: SemanticOptions,
        models: Models,
        soon: Later | None = None,
        later: Later | None = None,
    ) -> None:
        """`soon` runs short background tasks and `later` runs long ones. Without them, tasks run inline."""
        self._store, self._options, (self._embedder, self._local_embedder) = store, options, models
        self.auditor = Auditor(options, self._embedder.scaled(RETRY_COSINE))
        self._is_auto = options.judge == AUTO_JUDGE
        self._tenants = Tenants(store, options, self._embedder, soon, later)
        self._faq = FaqIndex(store, self._local_embedder, soon)
        self._mismatches = MismatchIndex(store, self._local_embedder, soon)
        self._followers = (self._tenants.follower, self._faq.follower, self._mismatches.follower)
        self.recorder = AnswerRecorder(self._tenants, options, store.counters)
        for follower in self._followers:
            follower.catch_up()

    def close(self) -> None:
        for follower in self._followers:
            follower.close()

    def look_up(self, question: UserQuestion) -> LookupResult:
        if not self._embedder.reads_whole(question.text):
            return LookupResult(
                detail="too-long" if self._embedder.knows_script(question.text) else "unknown-script"
            )
        for follower in self._followers:
            follower.catch_up()
        (vector,) = self._embedder.embed([question.text])
        tenant = self._tenants.find(question.scope.tenant)
        context, history = self._resolve(tenant, question)
        asked = Record(
            space=self._embedder.space,
            tenant=question.scope.tenant,
            key=question.key,
            context=context,
            question=question.text,
            vector=packed(vector),
            time=question.began_at,
            history=history,
        )
        if pinned := self._pinned(question, asked, vector):
            return pinned
        last_hit = self.auditor.take_last_hit(context)
        if tenant is None:
            return LookupResult(
                detail="learning" if self._options.similarity is None else "dissimilar", asked=asked
            )
        result = self._stored(tenant, question, asked, vector)
        if result.evidence is not None:
            self._sort_into_zone(tenant, question, result, result.evidence)
        matched = result.matched
        if (
            result.is_hit
            and matched
            and question.may_call
            and question.scope.may_store
            and matched.key != asked.key
        ):
            self.auditor.draw(asked, matched, last_hit)
        if result.evidence is not None:
            result.check_first = result.zone == "check" or result.is_audit
            if result.zone == "check":  # it is checked anyway, and so stands for no other look-up
                asked.role, asked.weight = "audit" if asked.role == "audit" else "miss", 1
        elif result.is_audit and self._options.similarity is None:
            result.detail = "audit"
        return result

    def is_canned(self, tenant_name: str) -> bool:
        if (tenant := self._tenants.find(tenant_name)) is None:
            return False
        with tenant.lock:
            return tenant.learner.is_canned(self._options.budget_of(tenant_name))

    def _resolve(self, tenant: Tenant | None, question: UserQuestion) -> tuple[str, History | None]:
        """Returns the context to search: the question's own, or that of a stored equivalent history."""
        history = question.history
        if history is None or not all(map(self._embedder.reads_whole, history.asked)):
            return question.context, None
        vector = normalised(self._embedder.embed(history.asked).sum(axis=0))
        min_cosine, others = self._options.similarity or self._embedder.scaled(_CHAIN_COSINE), []
        if tenant is not None:
            with tenant.lock:
                if not tenant.learner.knows(question.context):
                    others = tenant.learner.histories.near(history.settings, vector, min_cosine)
        for other in others:
            if other.history and is_same_chain(
                history, other.history, self._embedder, min_cosine, self._local_embedder
            ):
                return other.context, msgspec.structs.replace(history, replied=())
        return question.context, msgspec.structs.replace(history, vector=packed(vector))

    def _pinned(self, question: UserQuestion, asked: Record, vector: Vectors) -> LookupResult | None:
        # Pinned rows are never audited, so a request with a tighter budget may only match one exactly.
        budget = question.max_error
        is_tighter = budget is not None and budget < self._options.budget_of(asked.tenant)
        if (
            is_tighter
            or len(question.rejected_rows) >= _MAX_REJECTED_ROWS
            or not self._faq.serves(question.audiences)
        ):
            return None
        min_cosine = self._local_embedder.scaled(self._options.faq_similarity)
        if self._local_embedder is self._embedder:
            min_cosine = self._options.similarity or min_cosine
        elif self._local_embedder.reads_whole(question.text):
            (vector,) = self._local_embedder.embed([question.text])
        else:
            return None
        rejected = question.rejected_rows if question.judge else None
        row, similarity = self._faq.find(question.audiences, question.text, vector, min_cosine, rejected) or (
            None,
            0.0,
        )
        if row is None or self._mismatches.rules_out(asked.tenant, row, vector, similarity):
            return None
        entry = self._store.get(row.key)
        if entry is None or is_for_another(question.text, row.question, entry.value.decode(errors="replace")):
            return None
        return LookupResult(
            detail="pinned",
            asked=asked,
            entry=entry,
            matched_text=row.question,
            similarity=similarity,
            check_first=question.judge is not None,
        )

    def _stored(self, tenant: Tenant, question: UserQuestion, asked: Record, vector: Vectors) -> LookupResult:
        """Returns the chosen question with its answer, or the reason for a miss."""
        uses_model = question.judge is not None and not (self._is_auto and self.is_canned(tenant.name))
        for _ in range(_MAX_GONE):
            choice = self._choose(tenant, question, asked, vector, uses_model)
            if isinstance(choice, str):
                return LookupResult(detail=choice, asked=asked)
            record, similarity, evidence = choice
            # Reading the record counts as a use, so that it is not evicted before its answer.
            keys = record.answer_key, record_key(record.key), ban_key(question.scope, question.text)
            entry, _record, ban = self._store.get_many(keys)
            if ban is not None:
                return LookupResult(detail="guarded", asked=asked)
            if entry is not None and entry.is_fresh(asked.time):
                return LookupResult(
                    detail="semantic",
                    asked=asked,
                    entry=entry,
                    matched=record,
                    matched_text=record.question,
                    similarity=min(similarity, 1.0),
                    own_question=tenant.records.get(record.source, record).question,
                    is_for_model=evidence is not None
                    or (uses_model and self._options.similarity is not None),
                    evidence=evidence,
                )
            if not self._store.problem:
                record.fresh_until = 0.0
        return LookupResult(detail="absent", asked=asked)

    def _choose(
        self, tenant: Tenant, question: UserQuestion, asked: Record, vector: Vectors, uses_model: bool
    ) -> Choice | str:
        threshold, judge = self._options.similarity, question.judge
        if tenant.is_judge_failing:
            return "judge-error"
        if threshold is not None and question.max_error is None:
            with tenant.lock:
                near = tenant.learner.neighbours(asked.context, vector)
            return above_threshold(self._embedder, asked, near, threshold) if near else "dissimilar"
        with tenant.lock:
            if uses_model and judge and judge.is_working:
                choice = for_the_judge(self._embedder, tenant.learner, asked, vector)
            else:
                choice = within_budget(tenant.learner, asked, vector, self._budget(question))
                choice = "judge-error" if uses_model and choice == "learning" else choice
        return "dissimilar" if isinstance(choice, Choice) and choice.similarity < (threshold or 0) else choice

    def _sort_into_zone(
        self, tenant: Tenant, question: UserQuestion, result: LookupResult, evidence: Evidence
    ) -> None:
        """The candidate is served at once, checked first, or missed and perhaps checked afterwards."""
        judge = question.judge
        assert judge is not None and result.asked is not None
        with tenant.lock:
            verdicts = tenant.learner.verdicts
            verdicts.note_look_up(evidence)
            zone = (
                verdicts.zone(evidence, self._budget(question), judge.false_yes)
                if judge.is_trusted
                else "miss"
            )
            result.risk, is_cold = verdicts.risk(evidence), len(verdicts.labels) < MIN_LABELS
            result.decoy = tenant.learner.unrelated(result.asked) if judge.wants_decoy else None
        if zone == "serve" or (zone == "check" and judge.can_pay and question.may_call):
            result.zone = zone
            return
        result.detail = (
            "judge-error" if not judge.is_trusted else "risky" if judge.can_pay else "unprofitable"
        )
        if not judge.can_pay or not self.auditor.explores(result.risk, is_cold):
            result.entry = result.matched = result.evidence = None
            result.is_for_model = False
        result.similarity = None

    def _budget(self, question: UserQuestion) -> float:
        budget = self._options.budget_of(question.scope.tenant)
        return budget if question.max_error is None else min(budget, question.max_error)
