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
_ENOUGH_TO_TELL = 200
_NOT_CANNED = "Answers seldom repeat word for word, which the local judge needs; use --judge auto."
ADVICE = {
    "dissimilar": (
        "Few questions resemble an earlier one with the same model, parameters, prompt, history and user; "
        "if one of those varies needlessly, leave it out with an ignore rule or --share-users."
    ),
    "learning": "Too few similar questions have been answered; more traffic or a larger --max-error helps.",
    "guarded": "Similar questions differ in a name, number or other detail; only exact caching helps them.",
    "risky": (
        "Similar questions too often need different answers; "
        "a better --embedder or a larger --max-error would help."
    ),
    "rejected": "The judge rejects the stored answers; test it with `rehit calibrate`, or try another.",
    "unprofitable": "Checking costs more than its hits save; a cheaper --judge upstream:MODEL would help.",
    "too-long": "The questions are longer than the embedder reads; name one that reads more with --embedder.",
    "unknown-script": (
        "The embedder cannot read the questions' script; "
        "--embedder sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2 reads about fifty languages."
    ),
    "embedder-error": "The embedder is failing; /rehit/health has the cause, and --embedder names another.",
    "judge-error": "The judge gives no usable verdicts; name one that can with --judge upstream:MODEL.",
}


class TenantStatus(msgspec.Struct, frozen=True):
    """How far one tenant's learner has come, counted over the records that the tenant has now."""

    learning: bool
    max_error: float | None
    questions: int
    labels: int
    audits: int
    audits_wrong: int
    judge: str = "local"  # or model, or function
    canned: bool = False
    notice: str = ""  # why the judge model is not serving hits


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
    look_ups = {outcome: count("look_ups", outcome=outcome) for outcome in ("hit", "other", *ADVICE)}
    saved_money, spent_money = money("saved"), (money("audit"), money("helper"))
    has_prices = saved_money is not None and None not in spent_money
    return {
        "look_ups": (total := sum(look_ups.values())),
        "hits": look_ups["hit"],
        "waited_share": count("waits") / total if total else None,
        "saved_tokens": count("saved_tokens"),
        "net_tokens": count("saved_tokens") - count("audit_tokens") - count("helper_tokens"),
        "net_money": (saved_money or 0) - sum(filter(None, spent_money)) if has_prices else None,
        "advice": _advice(look_ups, list(tenants.values())),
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


def outcome_label(detail: str) -> str:
    """The label under which a look-up is counted."""
    return "hit" if detail in ("semantic", "pinned") else detail if detail in ADVICE else "other"


def _advice(look_ups: dict[str, int], tenants: list[dict[str, Any]]) -> str | None:
    """One sentence on why the judge is idle or nothing hits, and what would help."""
    if notice := next((tenant["notice"] for tenant in tenants if tenant["notice"]), None):
        return str(notice)
    reason = max(ADVICE, key=look_ups.__getitem__)
    if look_ups["hit"] or not look_ups[reason]:
        return None
    if reason == "learning" and look_ups[reason] >= _ENOUGH_TO_TELL and not any(t["canned"] for t in tenants):
        return _NOT_CANNED if any(tenant["judge"] == "local" for tenant in tenants) else ADVICE["risky"]
    return ADVICE[reason]


def _error(wrong: int, audits: int) -> dict[str, Any]:
    return {
        "audited_error": wrong / audits if audits else None,
        "audited_error_interval": [round(bound, 6) for bound in error_interval(wrong, audits)],
    }
