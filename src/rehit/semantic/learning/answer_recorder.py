"""Turns the upstream's answers and the judge's verdicts into records."""

from dataclasses import dataclass

from msgspec.structs import replace

from rehit.core.counters import Counters
from rehit.core.entry import Entry
from rehit.semantic.guards.echoes import echoes_of
from rehit.semantic.guards.vetoes import vetoes
from rehit.semantic.learning.tenants import Tenant, Tenants
from rehit.semantic.options import SemanticOptions
from rehit.semantic.questions import LookupResult, UpstreamAnswer, UserQuestion
from rehit.semantic.records import Record, digest_of, entry_of, record_key
from rehit.semantic.vectors import unpacked

_COMPARED_GROUPS = 2
_COMPARED_MEMBERS = 4


@dataclass
class AnswerRecorder:
    """Stores each answered question as a record for the tenant's learner, and notes each audit's verdict."""

    _tenants: Tenants
    _options: SemanticOptions
    _counters: Counters

    def record_answer(
        self, question: UserQuestion, result: LookupResult, answer: UpstreamAnswer
    ) -> list[list[str]]:
        """Records an answer. Returns, by group, the keys of the answers for a judge function to compare."""
        entry = answer.entry
        if result.asked is None or (entry is None and not result.is_audit):
            return []
        record = result.asked = replace(
            result.asked,
            fresh_until=entry.fresh_until if entry and answer.may_serve else 0.0,
            digest=digest_of(answer.text),
            echoes=echoes_of(question.text, answer.text),
        )
        tenant = self._tenants.get(record.tenant)
        with tenant.lock:
            learner, matched = tenant.learner, result.matched
            to_compare = (
                self._keys_to_compare(tenant, record, result) if self._options.has_judge_function else []
            )
            is_new_text = matched is not None and matched.digest != record.digest
            record.is_judged = not to_compare
            if entry is not None:
                record.group = tenant.add(record)
            if result.is_audit and matched and record.is_judged and not (result.is_for_model and is_new_text):
                group = learner.group_saying(record.context, record.digest)
                self._note_audit(
                    tenant, record, is_new_text and (not group or group is not learner.group_of(matched))
                )
            if entry is not None:
                self._save(tenant, question, record, entry)
        return to_compare

    def record_verdict(
        self, question: UserQuestion, result: LookupResult, entry: Entry | None, same_as: str
    ) -> None:
        """Adds a verdict to a recorded answer. `same_as` is the key of an equivalent one, or empty."""
        unjudged, tenant = result.asked, self._tenants.find(question.scope.tenant)
        if unjudged is None or tenant is None:
            return
        with tenant.lock:
            tenant.is_judge_failing = False
            learner, twin = tenant.learner, tenant.records.get(same_as)
            group = learner.group_of(twin) if twin else None
            audited = result.matched and tenant.records.get(result.matched.key)
            is_wrong = group is None or not audited or learner.group_of(audited) is not group
            is_wrong = not same_as if result.is_for_model else is_wrong
            record = replace(unjudged, is_judged=True, group=group.name if group else "")
            is_kept = tenant.records.get(record.key) is unjudged
            record = self._labelled(tenant, record, result, is_wrong)
            if is_kept:
                record.group = tenant.add(record)
            if result.is_audit:
                self._note_audit(tenant, record, is_wrong)
            if is_kept and entry is not None:
                self._save(tenant, question, record, entry)

    def record_route(self, question: UserQuestion, result: LookupResult) -> None:
        """Records a question that the judge matched to a stored answer, as another route to that answer."""
        asked, matched, entry = result.asked, result.matched, result.entry
        assert asked is not None and matched is not None and entry is not None
        shared = {name: getattr(matched, name) for name in ("digest", "echoes", "fresh_until", "group")}
        tenant = self._tenants.get(asked.tenant)
        with tenant.lock:
            record = self._labelled(
                tenant, replace(asked, source=entry.key, **shared), result, is_wrong=False
            )
            tenant.add(record)
            if result.is_audit:
                self._note_audit(tenant, record, is_wrong=False)
            self._save(tenant, question, record, entry)

    def judge_failed(self, tenant_name: str) -> None:
        """Stops the tenant's semantic hits until the judge function's next verdict."""
        self._counters.add("semantic_failures", part="judge")
        if tenant := self._tenants.find(tenant_name):
            tenant.is_judge_failing = True

    def _labelled(self, tenant: Tenant, record: Record, result: LookupResult, is_wrong: bool) -> Record:
        if result.evidence is None or result.matched is None:
            return record
        if (group := tenant.learner.group_of(result.matched)) is not None:
            for kind in {
                found.kind for found in vetoes(record.question, result.matched.question, record.earlier)
            }:
                group.note_veto(kind, was_right=is_wrong)
        features, needs_check = result.evidence
        return replace(record, features=tuple(features), needed_check=needs_check, was_wrong=is_wrong)

    def _keys_to_compare(self, tenant: Tenant, record: Record, result: LookupResult) -> list[list[str]]:
        """A judge function may cost money, so it is called only to get a label or to settle an audit."""
        learner = tenant.learner
        is_wanted = result.is_audit or self._options.similarity is None
        is_known = learner.group_saying(record.context, record.digest) is not None
        if not tenant.is_judge_failing and (is_known or not is_wanted):
            return []
        near, candidate = learner.assess(record, unpacked([record.vector])[0])
        audited = learner.group_of(result.matched) if result.matched else None
        groups = dict.fromkeys(filter(None, [audited, *(candidate.groups if candidate else ())]))
        to_compare = []
        for group in list(groups)[:_COMPARED_GROUPS]:
            nearest = [member for member in (near.records if near else ()) if member in group.members]
            members = dict.fromkeys(nearest + group.latest())
            keys = [member.key for member in members if member.digest and member.key != record.key]
            to_compare.append(keys[:_COMPARED_MEMBERS])
        return [keys for keys in to_compare if keys]

    def _note_audit(self, tenant: Tenant, record: Record, is_wrong: bool) -> None:
        if record.was_wrong is None and tenant.records.get(record.key) is record:
            record.was_wrong = is_wrong
            tenant.count(record, 1)
        self._counters.add("semantic_audits", kind=record.role, verdict="wrong" if is_wrong else "right")

    def _save(self, tenant: Tenant, question: UserQuestion, record: Record, answer: Entry) -> None:
        key, since, until = record_key(record.key), question.began_at, answer.keep_until
        entry = entry_of(
            key, record, question.scope, model=answer.model, parent=answer.key, since=since, until=until
        )
        if not self._tenants.put(record, entry):  # a purge arrived while the answer was in flight
            tenant.remove(record.key, is_purge=False)
        tenant.judge = question.judge or tenant.judge
        tenant.rebuild_if_due()
        self._tenants.publish(tenant)
