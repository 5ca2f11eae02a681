"""The semantic cache's evidence, for stats. Importing this loads no NumPy."""

from contextlib import suppress
from typing import Any

import msgspec

from rehit.core.counters import series
from rehit.core.entry import INTERNAL_TAG, Layer, Scope, Selector
from rehit.core.errors import StoreError
from rehit.semantic.interval import error_interval
from rehit.semantic.options import SemanticOptions
from rehit.semantic.records import entry_of, name_of, value_of
from rehit.stores.base import Store

_STATUS_TAG = f"{INTERNAL_TAG}semantic-standing"


class TenantStatus(msgspec.Struct, frozen=True):
    """How far one tenant's learner has come, counted over the records that the tenant has now."""

    learning: bool
    max_error: float | None
    questions: int
    labels: int
    audits: int
    audits_wrong: int


def publish_status(store: Store, status: TenantStatus, latest_key: str) -> None:
    """Stores the status in the scope of the tenant's latest record, so that one purge removes both."""
    if (latest := store.get(latest_key)) is not None:
        scope = Scope(latest.tenant, latest.namespace, (*latest.tags, _STATUS_TAG))
        key = f"standing-{name_of(latest.tenant)}"
        where = {"model": latest.model, "parent": latest.parent}
        store.put(entry_of(key, status, scope, **where, since=latest.created_at, until=latest.keep_until))


def semantic_stats(store: Store, options: SemanticOptions | None = None) -> dict[str, Any]:
    """Returns totals since the store was created. `options` tell whether an empty cache is learning."""
    counts, tenants = store.counts(), {}
    with suppress(StoreError):
        for entry in store.scan(Selector(layer=Layer.SEMANTIC, tags=(_STATUS_TAG,))):
            if status := value_of(entry, TenantStatus):
                error = _error(status.audits_wrong, status.audits)
                tenants[entry.tenant] = msgspec.structs.asdict(status) | error

    def count(name: str, **labels: str) -> int:
        return int(counts.get(series(f"semantic_{name}", **labels), 0))

    def money(purpose: str) -> float | None:
        """None if calls were made and none had a price."""
        return counts.get(f"semantic_{purpose}_money", None if count(f"{purpose}_unpriced") else 0.0)

    wrong, prompted_wrong = (count("audits", kind=kind, verdict="wrong") for kind in ("audit", "retry"))
    audits = wrong + count("audits", kind="audit", verdict="right")
    has_budget = options is not None and options.enabled and options.similarity is None
    return {
        "learning": any(tenant["learning"] for tenant in tenants.values()) if tenants else has_budget,
        "audits": audits,
        "audits_wrong": wrong,
        **_error(wrong, audits),
        "prompted_audits": prompted_wrong + count("audits", kind="retry", verdict="right"),
        "prompted_audits_wrong": prompted_wrong,
        "audit_tokens": count("audit_tokens"),
        "audit_money": money("audit"),
        "judge_calls": count("judge_calls"),
        "helper_tokens": count("helper_tokens"),
        "helper_money": money("helper"),
        "feedback_wrong": count("feedback", verdict="wrong"),
        "feedback_correct": count("feedback", verdict="right"),
        "embedder_failures": count("failures", part="embedder"),
        "judge_failures": count("failures", part="judge"),
        "tenants": tenants,
    }


def _error(wrong: int, audits: int) -> dict[str, Any]:
    return {
        "audited_error": wrong / audits if audits else None,
        "audited_error_interval": [round(bound, 6) for bound in error_interval(wrong, audits)],
    }
