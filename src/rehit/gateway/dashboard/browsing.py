"""Entries as the dashboard lists, searches and shows them."""

import time
from itertools import islice
from typing import Any

from rehit.admin.inspection import find_entry, inspect
from rehit.core.entry import INTERNAL_TAG, Entry, Layer, Selector
from rehit.pipeline.reply.answers import stored_answer
from rehit.protocols.base import BadRequest
from rehit.protocols.conversation import Segment
from rehit.protocols.registry import api_named
from rehit.protocols.text import TextApi
from rehit.stores.tiered.store import TieredStore

PAGE_SIZE = 50
SEARCH_SECONDS = 1.0  # after this, a search returns its results so far and the next offset

_PREVIEW_CHARS = 200
_MAX_SHOWN_CHARS = 100_000
_MAX_SEARCHED_BYTES = 1_000_000  # of a request or a value that is not a conversation
_OPAQUE = (Layer.KV, Layer.FEATURE, Layer.TENSOR, Layer.EMBEDDING, Layer.RETRIEVAL)


def list_entries(
    store: TieredStore, search: str, layer: str, only_pinned: bool, offset: int
) -> dict[str, Any]:
    """An entry matches if each word is in its text, key, model, tenant, namespace or tags."""
    words, now = search.casefold().split(), store.clock()
    found: list[dict[str, Any]] = []
    deadline = None
    for position, entry in enumerate(islice(store.scan(Selector(layer=layer or None)), offset, None), offset):
        deadline = deadline or time.monotonic() + SEARCH_SECONDS
        if len(found) == PAGE_SIZE or (position > offset and time.monotonic() > deadline):
            return {"entries": found, "next": position}
        if (only_pinned and not entry.pinned) or (not layer and entry.layer in Layer.AUXILIARY):
            continue
        prompt, answer = _texts(entry)
        tags = [tag for tag in entry.tags if not tag.startswith(INTERNAL_TAG)]
        if words:
            labels = entry.key, entry.model, entry.tenant, entry.namespace, *tags
            text = "\n".join((*labels, *(part.text for part in prompt), answer)).casefold()
            if not all(word in text for word in words):
                continue
        found.append(
            {name: getattr(entry, name) for name in ("key", "layer", "model", "namespace", "pinned")}
            | {"tags": tags, "bytes": entry.size, "age": now - entry.created_at, "fresh": entry.is_fresh(now)}
            | {
                "question": prompt[-1].text[:_PREVIEW_CHARS] if prompt else "",
                "answer": answer[:_PREVIEW_CHARS],
            }
        )
    return {"entries": found, "next": None}


def show_entry(store: TieredStore, key: str) -> dict[str, Any] | None:
    entry, described = find_entry(store, key), inspect(store, key)
    if entry is None or described is None:
        return None
    prompt, answer = _texts(entry)
    return described | {
        "request": _shortened(described["request"] or ""),
        "value": _shortened(described["value"] or ""),
        "prompt": [{"role": part.role, "text": _shortened(part.text)} for part in prompt],
        "answer": _shortened(answer),
    }


def _texts(entry: Entry) -> tuple[list[Segment], str]:
    api, answer = api_named(str(entry.meta.get("api"))), stored_answer(entry)
    if not isinstance(api, TextApi) or answer is None:
        asked = _as_text(entry.request) or str(entry.meta.get("question") or entry.meta.get("function") or "")
        value = "" if entry.layer in _OPAQUE else _as_text(entry.value)
        return [Segment("", "request", asked)] if asked else [], value
    content = api.content(answer)
    said = "\n".join((content.text, *content.calls)).strip() if content else ""
    try:
        query = api.parse(entry.request, {}, path=str(entry.meta.get("path", ""))) if entry.request else None
    except BadRequest:
        query = None
    return api.prefix(query) if query else [], said


def _as_text(data: bytes | None) -> str:
    head = (data or b"")[:_MAX_SEARCHED_BYTES]
    return "" if b"\0" in head else head.decode(errors="replace")


def _shortened(text: str) -> str:
    more = len(text) - _MAX_SHOWN_CHARS
    return text if more <= 0 else f"{text[:_MAX_SHOWN_CHARS]}… ({more:,} more characters)"
