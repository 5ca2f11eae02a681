"""The semantic cache: looks a question up, and learns from the upstream's answer. It blocks; call it off the loop."""

import random

import msgspec

from rehit.core.entry import Entry
from rehit.semantic.embedders.opening import Models
from rehit.semantic.faq_index import FaqIndex
from rehit.semantic.following import Later
from rehit.semantic.histories import is_same_chain
from rehit.semantic.judge import LocalJudge, Said, digest_of
from rehit.semantic.options import LOCAL_JUDGE, SemanticOptions
from rehit.semantic.questions import Answered, Finding, Question
from rehit.semantic.records import History, Record, entry_of, record_key
from rehit.semantic.selection import Choice, above_threshold, within_budget
from rehit.semantic.tenants import Tenant, Tenants
from rehit.semantic.vectors import Vectors, normalised, packed, unpacked
from rehit.semantic.wording import CANNED
from rehit.stores.tiered import TieredStore

_CHAIN_COSINE = 0.8
_RETRY_SECONDS = 60
_RETRY_COSINE = 0.7
_MAX_LAST_HITS = 10_000
_JUDGED_GROUPS = 2
_JUDGED_MEMBERS = 4
_MAX_GONE = 3  # answers found missing in one look-up


class SemanticCache:
    def __init__(
        self,
        store: TieredStore,
        options: SemanticOptions,
        models: Models,
        soon: Later | None = None,
        later: Later | None = None,
    ) -> None:
        """`soon` runs short tasks in the background and `later` long ones. Without them all is done in line."""
        self._store, self._options, (self._embedder, self._reader) = store, options, models
        self._space = self._embedder.space
        self.judge = LocalJudge(self._reader)
        self._chance = random.Random(options.seed)
        self._last_hits: dict[str, Finding] = {}  # by context, if the last question there was a hit
        self._tenants = Tenants(store, options, self._embedder, soon, later)
        self._faq = FaqIndex(store, self._reader, soon)
        self._catch_up()

    def close(self) -> None:
        self._tenants.follower.close()
        self._faq.follower.close()

    def look_up(self, question: Question) -> Finding:
        if not self._embedder.reads_whole(question.text):
            return Finding(detail="too-long")
        self._catch_up()
        (vector,) = self._embedder.embed([question.text])
        tenant = self._tenants.find(question.scope.tenant)
        context, history = self._resolve(tenant, question)
        asked = Record(
            space=self._space,
            tenant=question.scope.tenant,
            key=question.key,
            context=context,
            question=question.text,
            vector=packed(vector),
            time=question.began_at,
            history=history,
        )
        if pinned := self._pinned(tenant, question, asked, vector):
            return pinned
        last_hit = self._last_hits.pop(context, None)
        choice: Choice | str = "learning" if self._options.similarity is None else "dissimilar"
        for _ in range(_MAX_GONE if tenant else 0):
            assert tenant is not None
            choice = self._choose(tenant, asked, vector, question.max_error)
            if isinstance(choice, str):
                break
            # Reading the record too keeps it as long as the answer that it leads to.
            entry, _ = self._store.get_many((choice.record.key, record_key(choice.record.key)))
            if entry is not None and entry.is_fresh(asked.time):
                return self._found(tenant, question, asked, choice, entry, last_hit)
            choice.record.fresh_until = 0.0
        return Finding(detail=choice if isinstance(choice, str) else "absent", asked=asked)

    def served(self, question: Question, finding: Finding) -> None:
        """Quick enough for the event loop."""
        if finding.asked is not None and finding.matched is not None and question.scope.may_store:
            if len(self._last_hits) >= _MAX_LAST_HITS:
                self._last_hits.clear()
            self._last_hits[finding.asked.context] = finding

    def same_answer(self, tenant_name: str, one: str, other: str) -> bool:
        """The local judge's verdict on two answers, by what it has learned of the tenant's wording."""
        tenant = self._tenants.find(tenant_name)
        if tenant is not None:
            with tenant.lock:
                if tenant.learner.wording is CANNED:
                    return digest_of(one) == digest_of(other)
        return self.judge.same(one, other)

    def learn(self, question: Question, finding: Finding, answered: Answered) -> list[list[str]]:
        """Returns the keys of the answers that another judge should compare this one with, by group, for `settle`."""
        answer, entry, served = answered.text, answered.entry, answered.audited
        record, is_local = finding.asked, self._options.judge == LOCAL_JUDGE
        assert record is not None
        if entry is None and not finding.is_audit:
            return []
        said = self.judge.read(answer) if is_local else Said(digest_of(answer))
        fresh_until = entry.fresh_until if entry and answered.may_serve else 0.0
        record = finding.asked = msgspec.structs.replace(record, fresh_until=fresh_until, **said._asdict())
        tenant = self._tenants.get(record.tenant) if entry else self._tenants.find(record.tenant)
        if tenant is None:
            return []
        with tenant.lock:
            learner = tenant.learner
            rivals = [] if is_local else self._rivals(tenant, finding)
            record.is_judged = not rivals
            if entry is not None:
                record.group = tenant.add(record)
            if finding.is_audit and finding.matched is not None and not rivals:
                group = learner.group_of(finding.matched)
                if (
                    is_local
                    and served is not None
                    and (learner.wording is None or entry is None or not group)
                ):
                    is_wrong = not self.judge.same(served, answer)
                else:
                    is_wrong = record.digest != finding.matched.digest and (
                        not group or group.name != record.group
                    )
                self._note_verdict(tenant, record, is_wrong, is_filed=entry is not None)
            if entry is not None:
                self._save(tenant, question, record, entry)
        return rivals

    def settle(self, question: Question, finding: Finding, entry: Entry | None, same_as: str) -> None:
        """Takes another judge's verdict: the key of an answer that says the same, or none."""
        unjudged = finding.asked
        tenant = self._tenants.find(question.scope.tenant)
        if unjudged is None or tenant is None:
            return
        with tenant.lock:
            tenant.is_judge_failing = False
            learner, twin = tenant.learner, tenant.records.get(same_as)
            group = twin and learner.group_of(twin)
            record = msgspec.structs.replace(unjudged, is_judged=True, group=group.name if group else "")
            is_kept = entry is not None and tenant.records.get(record.key) is unjudged
            if is_kept:
                record.group = tenant.add(record)
            if finding.is_audit and finding.matched is not None:
                is_wrong = not group or learner.group_of(finding.matched) is not group
                self._note_verdict(tenant, record, is_wrong, is_filed=is_kept)
            if is_kept and entry is not None:
                self._save(tenant, question, record, entry)

    def judge_failed(self, tenant_name: str) -> None:
        """Hits cannot be checked, so none is served until the judge next gives a verdict."""
        self._store.counters.add("semantic_failures", part="judge")
        if tenant := self._tenants.find(tenant_name):
            tenant.is_judge_failing = True

    def _catch_up(self) -> None:
        self._tenants.follower.catch_up()
        self._faq.follower.catch_up()

    def _resolve(self, tenant: Tenant | None, question: Question) -> tuple[str, History | None]:
        """The context to search: the question's own, or that of a history which its own rewords."""
        history = question.history
        if history is None or not all(map(self._embedder.reads_whole, history.asked)):
            return question.context, None
        vector = normalised(self._embedder.embed(history.asked).sum(axis=0))
        least = self._options.similarity or self._embedder.scaled(_CHAIN_COSINE)
        if tenant is not None:
            with tenant.lock:
                learner = tenant.learner
                others = (
                    []
                    if learner.knows(question.context)
                    else learner.histories.near(history.settings, vector, least)
                )
            for other in others:
                if other.history and is_same_chain(
                    history, other.history, self._embedder, least, self.judge.same
                ):
                    return other.context, msgspec.structs.replace(history, replied=())
        return question.context, msgspec.structs.replace(history, vector=packed(vector))

    def _pinned(
        self, tenant: Tenant | None, question: Question, asked: Record, vector: Vectors
    ) -> Finding | None:
        # No audit can vouch for a pinned row, so a request that asks for a tighter budget gets no loose match.
        if not self._faq.serves(question.audiences) or self._is_tightened(asked.tenant, question.max_error):
            return None
        if self._reader is not self._embedder:
            if not self._reader.reads_whole(question.text):
                return None
            (vector,) = self._reader.embed([question.text])
        least = self._reader.scaled(self._options.faq_similarity)
        if self._options.similarity is not None and self._reader is self._embedder:
            least = self._options.similarity
        found = self._faq.find(question.audiences, question.text, vector, least)
        entry = found and self._store.get(found[0].key)
        if not found or not entry:
            return None
        return Finding(
            detail="pinned", asked=asked, entry=entry, matched_text=found[0].question, similarity=found[1]
        )

    def _is_tightened(self, tenant: str, max_error: float | None) -> bool:
        return max_error is not None and (max_error == 0 or max_error < self._options.budget_of(tenant))

    def _choose(
        self, tenant: Tenant, asked: Record, vector: Vectors, max_error: float | None
    ) -> Choice | str:
        threshold, budget = self._options.similarity, self._options.budget_of(tenant.name)
        with tenant.lock:
            near = tenant.learner.neighbours(asked.context, vector)
            choice: Choice | str = "dissimilar"
            if threshold is None or max_error is not None:
                budget = (
                    budget
                    if max_error is None
                    else max_error
                    if threshold is not None
                    else min(budget, max_error)
                )
                choice = within_budget(tenant.learner, asked, vector, near, budget) if near else choice
                if isinstance(choice, str):
                    is_learning = budget > 0 and tenant.learner.risk.cut_off(budget) == 0
                    return "judge-error" if tenant.is_judge_failing else "learning" if is_learning else choice
        if threshold is not None and near is not None:
            if isinstance(choice, str):
                choice = above_threshold(self._embedder, asked, near, threshold)
            elif choice.similarity < threshold:
                choice = "dissimilar"
        return "judge-error" if tenant.is_judge_failing else choice

    def _found(
        self,
        tenant: Tenant,
        question: Question,
        asked: Record,
        choice: Choice,
        entry: Entry,
        last: Finding | None,
    ) -> Finding:
        rate, role = self._options.audit_rate, "miss"
        if question.may_audit and question.scope.may_store:
            if self._chance.random() < rate:
                asked.role, asked.weight = "audit", round(1 / rate)
            elif last is not None and self._is_retry(tenant, asked, choice.record, last):
                asked.role = "retry"
        return Finding(
            detail="audit" if asked.role != role and self._options.similarity is None else "semantic",
            asked=asked,
            entry=entry,
            matched=choice.record,
            matched_text=choice.record.question,
            similarity=min(choice.similarity, 1.0),
        )

    def _is_retry(self, tenant: Tenant, asked: Record, matched: Record, last: Finding) -> bool:
        """Whether this rewords the question just before it, which was a hit: the user may have got a wrong answer."""
        assert last.asked is not None and last.matched is not None
        if asked.time - last.asked.time > _RETRY_SECONDS or asked.key == last.asked.key:
            return False
        one, other = unpacked([asked.vector, last.asked.vector])
        return matched.digest == last.matched.digest or float(one @ other) >= self._embedder.scaled(
            _RETRY_COSINE
        )

    def _rivals(self, tenant: Tenant, finding: Finding) -> list[list[str]]:
        """Another judge costs money, so it is asked only where its verdict is a label or an audit."""
        record, learner = finding.asked, tenant.learner
        assert record is not None
        is_wanted = finding.is_audit or self._options.similarity is None or tenant.is_judge_failing
        is_known = learner.group_saying(record.context, record.digest) is not None
        (vector,) = unpacked([record.vector])
        near = learner.neighbours(record.context, vector)
        if not is_wanted or near is None or (is_known and not tenant.is_judge_failing):
            return []
        candidate = learner.candidate(record.question, vector, near, record.earlier, record.time)
        groups = [
            finding.matched and learner.group_of(finding.matched),
            *(candidate.evidence.groups if candidate else ()),
        ]
        rivals = [
            [
                member.key
                for member in (*near.records, *group.latest())
                if member in group.members and member.digest and member.key != record.key
            ]
            for group in list(dict.fromkeys(filter(None, groups)))[:_JUDGED_GROUPS]
        ]
        return [list(dict.fromkeys(keys))[:_JUDGED_MEMBERS] for keys in rivals if keys]

    def _note_verdict(self, tenant: Tenant, record: Record, is_wrong: bool, is_filed: bool) -> None:
        record.was_wrong = is_wrong
        tenant.count(record, is_filed)
        self._store.counters.add(
            "semantic_audits", kind=record.role, verdict="wrong" if is_wrong else "right"
        )

    def _save(self, tenant: Tenant, question: Question, record: Record, answer: Entry) -> None:
        where = {"model": answer.model, "parent": answer.key}
        entry = entry_of(
            record_key(record.key),
            record,
            question.scope,
            **where,
            since=question.began_at,
            until=answer.keep_until,
        )
        self._tenants.own(record)
        if not self._tenants.follower.put(entry):  # a purge came while the answer was on its way
            tenant.remove(record.key, is_purge=False)
        tenant.study_if_due()
        self._tenants.publish(tenant)
