"""Tells the caller of an offline gateway why its request has no answer."""

from rehit.core.errors import RehitError
from rehit.pipeline.exchange import Call
from rehit.pipeline.options import PipelineOptions
from rehit.stores.tiered.store import TieredStore

_MAX_DIFFERENCES = 5


def explain_unrecorded(store: TieredStore, options: PipelineOptions, call: Call) -> str:
    """Compares the request with the nearest one that its own tenant has stored. This reads the store."""
    from rehit.replay.explain.sources import explain_miss
    from rehit.replay.formats import Logged

    request = call.request
    opening = f"rehit is offline, and has no recorded answer to {request.method} {request.path}."
    if call.api is None or call.query is None:
        return f"{opening} That route is never cached."
    headers = call.query.headers | {
        "rehit-namespace": call.scope.namespace,
        "rehit-sample": "1",
        "rehit-ttl": "1",
    }
    try:
        logged = Logged(request.path, request.body, headers, call.scope.tenant)
        explanation = explain_miss(logged, store, options, own_tenant_only=True)
    except RehitError:
        return opening
    if explanation.same_key:
        return f"{opening} The same body has expired, or has another sample, header or service."
    if not explanation.differences:
        return f"{opening} {explanation.summary}"
    lines = (
        f"{each.field}: {each.a} here, {each.b} recorded"
        for each in explanation.differences[:_MAX_DIFFERENCES]
    )
    return "\n  ".join((f"{opening} It differs from the nearest recording in:", *lines))
