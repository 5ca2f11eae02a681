"""Deletes cached answers that would hide a newly pinned row, since exact entries are looked up first."""

from collections.abc import Collection

from rehit.core.entry import Entry, Layer, Scope, Selector
from rehit.pipeline.exchange import Call, Request
from rehit.protocols.base import BadRequest
from rehit.protocols.registry import api_named
from rehit.semantic.faq.importing import PinScope
from rehit.semantic.faq.pinned import audiences_of, conversation_of
from rehit.semantic.faq.rows import ANY, tidied
from rehit.semantic.records import record_key
from rehit.stores.base import Store


def drop_superseded(store: Store, questions: Collection[str], pin_scope: PinScope) -> int:
    """Returns the number deleted. An entry stored without its request is not recognised, and stays."""
    keys = [
        entry.key
        for model in ([None] if ANY in pin_scope.models else pin_scope.models)
        for entry in store.scan(Selector(layer=Layer.ANSWER, model=model))
        if not entry.pinned and _is_answered(entry, questions, pin_scope)
    ]
    if keys:
        store.delete([*keys, *map(record_key, keys)])
    return len(keys)


def _is_answered(entry: Entry, questions: Collection[str], pin_scope: PinScope) -> bool:
    api = api_named(str(entry.meta.get("api")))
    if api is None or entry.request is None:
        return False
    try:
        query = api.parse(entry.request, {}, path=str(entry.meta.get("path", "")))
    except BadRequest:
        return False
    call = Call(Request("POST", "", "", [], entry.request), Scope(entry.tenant), api, query)
    conversation = conversation_of(call)
    if conversation is None or tidied(conversation.question) not in questions:
        return False
    return any(
        tenant in pin_scope.tenants and system == tidied(pin_scope.system)
        for tenant, _, system in audiences_of(call, conversation)
    )
