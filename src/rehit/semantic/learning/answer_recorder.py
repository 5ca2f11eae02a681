"""Turns the upstream's answers into records and verdicts."""

from dataclasses import dataclass

import msgspec

from rehit.core.counters import Counters
from rehit.core.entry import Entry
from rehit.semantic.judging.local import AnswerSignature, LocalJudge, digest_of
from rehit.semantic.learning.learner import Learner
from rehit.semantic.learning.tenants import Tenant, Tenants
from rehit.semantic.learning.wording import CANNED
from rehit.semantic.options import LOCAL_JUDGE, SemanticOptions
from rehit.semantic.questions import LookupResult, UpstreamAnswer, UserQuestion
from rehit.semantic.records import Record, entry_of, record_key
from rehit.semantic.vectors import unpacked

_JUDGED_GROUPS = 2
_JUDGED_MEMBERS = 4


@dataclass
class AnswerRecorder:
    """Stores each upstream answer as a record for the tenant's learner, and notes each audit's verdict."""

    _tenants: Tenants
    _judge: LocalJudge
    _options: SemanticOptions
    _counters: Counters

    def record_answer(
        self, question: UserQuestion, result: LookupResult, answer: UpstreamAnswer
    ) -> list[list[str]]:
        """Records an answer. Returns, by group, the keys of the answers to show to an external judge."""
        entry, is_local = answer.entry, self._options.judge == LOCAL_JUDGE
        if result.asked is None or (entry is None and not result.is_audit):
            return []
        signature = self._judge.read(answer.text) if is_local else AnswerSignature(digest_of(answer.text))
        fresh_until = entry.fresh_until if entry and answer.may_serve else 0.0
        record = msgspec.structs.replace(result.asked, fresh_until=fresh_until, **signature._asdict())
        result.asked = record
        tenant = self._tenants.get(record.tenant)
        with tenant.lock:
            keys_to_judge = [] if is_local else self._keys_to_judge(tenant, record, result)
            record.is_judged = not keys_to_judge
            if entry is not None:
                record.group = tenant.add(record)
            if result.is_audit and result.matched is not None and not keys_to_judge:
                is_wrong = not self._agree(tenant.learner, record, result.matched, answer)
                self._note_verdict(tenant, record, is_wrong)
            if entry is not None:
                self._save(tenant, question, record, entry)
        return keys_to_judge

    def record_verdict(
        self, question: UserQuestion, result: LookupResult, entry: Entry | None, same_as: str
    ) -> None:
        """Records an external judge's verdict. `same_as` is the key of an equivalent answer, or empty."""
        unjudged, tenant = result.asked, self._tenants.find(question.scope.tenant)
        if unjudged is None or tenant is None:
            return
        with tenant.lock:
            tenant.is_judge_failing = False
            learner, twin = tenant.learner, tenant.records.get(same_as)
            group = learner.group_of(twin) if twin else None
            record = msgspec.structs.replace(unjudged, is_judged=True, group=group.name if group else "")
            is_kept = tenant.records.get(record.key) is unjudged
            if is_kept:
                record.group = tenant.add(record)
            if result.is_audit and result.matched is not None:
                is_wrong = group is None or learner.group_of(result.matched) is not group
                self._note_verdict(tenant, record, is_wrong)
            if is_kept and entry is not None:
                self._save(tenant, question, record, entry)

    def judge_failed(self, tenant_name: str) -> None:
        """Stops the tenant's semantic hits until the judge's next verdict, since none can be checked."""
        self._counters.add("semantic_failures", part="judge")
        if tenant := self._tenants.find(tenant_name):
            tenant.is_judge_failing = True

    def same_answer(self, tenant_name: str, one: str, other: str) -> bool:
        """Compares two answers locally. If the tenant's answers are canned, their words must be equal."""
        if tenant := self._tenants.find(tenant_name):
            with tenant.lock:
                if tenant.learner.wording is CANNED:
                    return digest_of(one) == digest_of(other)
        return self._judge.same(one, other)

    def _agree(self, learner: Learner, record: Record, matched: Record, answer: UpstreamAnswer) -> bool:
        if record.digest == matched.digest:
            return True
        ours, theirs = learner.group_of(record), learner.group_of(matched)
        has_groups = ours is not None and theirs is not None
        if record.gist and answer.audited is not None and (learner.wording is None or not has_groups):
            return self._judge.same(answer.audited, answer.text)
        return has_groups and ours is theirs

    def _keys_to_judge(self, tenant: Tenant, record: Record, result: LookupResult) -> list[list[str]]:
        """Picks answers for the external judge, which costs money: only to get a label or settle an audit."""
        learner = tenant.learner
        is_wanted = result.is_audit or self._options.similarity is None
        is_known = learner.group_saying(record.context, record.digest) is not None
        if not tenant.is_judge_failing and (is_known or not is_wanted):
            return []
        near, candidate = learner.assess(record, unpacked([record.vector])[0])
        audited = learner.group_of(result.matched) if result.matched else None
        groups = dict.fromkeys(filter(None, [audited, *(candidate.groups if candidate else ())]))
        keys_to_judge = []
        for group in list(groups)[:_JUDGED_GROUPS]:
            nearest = [member for member in (near.records if near else ()) if member in group.members]
            members = dict.fromkeys(nearest + group.latest())
            keys = [member.key for member in members if member.digest and member.key != record.key]
            keys_to_judge.append(keys[:_JUDGED_MEMBERS])
        return [keys for keys in keys_to_judge if keys]

    def _note_verdict(self, tenant: Tenant, record: Record, is_wrong: bool) -> None:
        record.was_wrong = is_wrong
        if tenant.records.get(record.key) is record:
            tenant.count(record, 1)
        self._counters.add("semantic_audits", kind=record.role, verdict="wrong" if is_wrong else "right")

    def _save(self, tenant: Tenant, question: UserQuestion, record: Record, answer: Entry) -> None:
        key, since, until = record_key(record.key), question.began_at, answer.keep_until
        entry = entry_of(
            key, record, question.scope, model=answer.model, parent=answer.key, since=since, until=until
        )
        if not self._tenants.put(record, entry):  # a purge arrived while the answer was in flight
            tenant.remove(record.key, is_purge=False)
        tenant.rebuild_if_due()
        self._tenants.publish(tenant)
