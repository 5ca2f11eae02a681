"""The semantic cache's look-up."""

import msgspec

from rehit.core.entry import Entry
from rehit.semantic.embedders.factory import Models
from rehit.semantic.faq.index import FaqIndex, MismatchIndex
from rehit.semantic.judging.local import LocalJudge
from rehit.semantic.learning.answer_recorder import AnswerRecorder
from rehit.semantic.learning.histories import is_same_chain
from rehit.semantic.learning.tenants import Tenant, Tenants
from rehit.semantic.lookup.audits import RETRY_COSINE, Auditor
from rehit.semantic.lookup.selection import Choice, above_threshold, within_budget
from rehit.semantic.options import SemanticOptions
from rehit.semantic.questions import LookupResult, UserQuestion
from rehit.semantic.records import History, Record, record_key
from rehit.semantic.vectors import Vectors, normalised, packed
from rehit.stores.changes.follower import Later
from rehit.stores.tiered.store import TieredStore

_CHAIN_COSINE = 0.8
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
        self._judge = LocalJudge(self._local_embedder)
        self._tenants = Tenants(store, options, self._embedder, soon, later)
        self._faq = FaqIndex(store, self._local_embedder, soon)
        self._mismatches = MismatchIndex(store, self._local_embedder, soon)
        self._followers = (self._tenants.follower, self._faq.follower, self._mismatches.follower)
        self.recorder = AnswerRecorder(self._tenants, self._judge, options, store.counters)
        for follower in self._followers:
            follower.catch_up()

    def close(self) -> None:
        for follower in self._followers:
            follower.close()

    def look_up(self, question: UserQuestion) -> LookupResult:
        if not self._embedder.reads_whole(question.text):
            return LookupResult(detail="too-long")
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
        last_hit, has_budget = self.auditor.take_last_hit(context), self._options.similarity is None
        if tenant is None:
            return LookupResult(detail="learning" if has_budget else "dissimilar", asked=asked)
        found = self._stored(tenant, asked, vector, question.max_error)
        if isinstance(found, str):
            return LookupResult(detail=found, asked=asked)
        (matched, similarity), entry = found
        if question.may_audit and question.scope.may_store and matched.key != asked.key:
            self.auditor.draw(asked, matched, last_hit)
        return LookupResult(
            detail="audit" if asked.role != "miss" and has_budget else "semantic",
            asked=asked,
            entry=entry,
            matched=matched,
            matched_text=matched.question,
            similarity=min(similarity, 1.0),
        )

    def _resolve(self, tenant: Tenant | None, question: UserQuestion) -> tuple[str, History | None]:
        """Returns the context to search: the question's own, or that of a stored equivalent history."""
        history = question.history
        if history is None or not all(map(self._embedder.reads_whole, history.asked)):
            return question.context, None
        vector = normalised(self._embedder.embed(history.asked).sum(axis=0))
        min_cosine, others = self._options.similarity or self._embedder.scaled(_CHAIN_COSINE), []
        if tenant is not None and question.max_error != 0:
            with tenant.lock:
                if not tenant.learner.knows(question.context):
                    others = tenant.learner.histories.near(history.settings, vector, min_cosine)
        for other in others:
            if other.history and is_same_chain(
                history, other.history, self._embedder, min_cosine, self._judge.interchangeable
            ):
                return other.context, msgspec.structs.replace(history, replied=())
        return question.context, msgspec.structs.replace(history, vector=packed(vector))

    def _pinned(self, question: UserQuestion, asked: Record, vector: Vectors) -> LookupResult | None:
        # Pinned rows are never audited, so a request with a tighter budget may only match one exactly.
        budget = question.max_error
        is_tighter = budget is not None and (budget == 0 or budget < self._options.budget_of(asked.tenant))
        if is_tighter or not self._faq.serves(question.audiences):
            return None
        min_cosine = self._local_embedder.scaled(self._options.faq_similarity)
        if self._local_embedder is self._embedder:
            min_cosine = self._options.similarity or min_cosine
        elif self._local_embedder.reads_whole(question.text):
            (vector,) = self._local_embedder.embed([question.text])
        else:
            return None
        row, similarity = self._faq.find(question.audiences, question.text, vector, min_cosine) or (None, 0.0)
        if row is None or self._mismatches.rules_out(asked.tenant, row, vector, similarity):
            return None
        if (entry := self._store.get(row.key)) is None:
            return None
        return LookupResult(
            detail="pinned", asked=asked, entry=entry, matched_text=row.question, similarity=similarity
        )

    def _stored(
        self, tenant: Tenant, asked: Record, vector: Vectors, max_error: float | None
    ) -> tuple[Choice, Entry] | str:
        """Returns the chosen question and its answer, or the reason for a miss."""
        for _ in range(_MAX_GONE):
            choice = self._choose(tenant, asked, vector, max_error)
            if isinstance(choice, str):
                return choice
            # Reading the record counts as a use, so that it is not evicted before its answer.
            entry, _record = self._store.get_many((choice.record.key, record_key(choice.record.key)))
            if entry is not None and entry.is_fresh(asked.time):
                return choice, entry
            if not self._store.problem:
                choice.record.fresh_until = 0.0
        return "absent"

    def _choose(
        self, tenant: Tenant, asked: Record, vector: Vectors, max_error: float | None
    ) -> Choice | str:
        threshold, budget = self._options.similarity, self._options.budget_of(tenant.name)
        if tenant.is_judge_failing:
            return "judge-error"
        if threshold is not None and max_error is None:
            with tenant.lock:
                near = tenant.learner.neighbours(asked.context, vector)
            return above_threshold(self._embedder, asked, near, threshold) if near else "dissimilar"
        with tenant.lock:
            choice = within_budget(
                tenant.learner, asked, vector, budget if max_error is None else min(budget, max_error)
            )
        return "dissimilar" if isinstance(choice, Choice) and choice.similarity < (threshold or 0) else choice
