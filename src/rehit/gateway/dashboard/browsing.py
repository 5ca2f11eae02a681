"""Entries as the dashboard lists, searches and shows them."""

import re
import time
from itertools import islice
from typing import Any

from rehit.admin.inspection import find_entry, inspect
from rehit.core.entry import FAQ_TAG, INTERNAL_TAG, Entry, Layer, Selector
from rehit.gateway.dashboard.previews import PREVIEW_CHARS, previews
from rehit.pipeline.reply.answers import stored_answer
from rehit.protocols.base import BadRequest
from rehit.protocols.registry import api_named
from rehit.protocols.text import TextApi
from rehit.protocols.transcript import Message, Part, as_json, reply_of
from rehit.stores.tiered.store import TieredStore

PAGE_SIZE = 50
SEARCH_SECONDS = 1.0  # after this, a search returns its results so far and the next offset

_MAX_SHOWN_CHARS = 100_000
_MAX_IMAGE_CHARS = 4_000_000
_MAX_SEARCHED_BYTES = 1_000_000  # of a request or a value that is not a conversation
_MIN_HASH_CHARS = 8  # a shorter word would match hashes by chance
_HASH = re.compile(r"[0-9a-f]{12}")
_OPAQUE = (Layer.KV, Layer.FEATURE, Layer.TENSOR, Layer.EMBEDDING, Layer.RETRIEVAL)


def list_entries(
    store: TieredStore, search: str, layer: str, only_pinned: bool, offset: int, limit: int = PAGE_SIZE
) -> dict[str, Any]:
    """An entry matches if each word is in its text or its labels, or is the start of its key."""
    words, now = search.casefold().split(), store.clock()
    found: list[dict[str, Any]] = []
    prompts, deadline, next_offset = [], None, None
    for position, entry in enumerate(islice(store.scan(Selector(layer=layer or None)), offset, None), offset):
        deadline = deadline or time.monotonic() + SEARCH_SECONDS
        if len(found) == min(limit, PAGE_SIZE) or (position > offset and time.monotonic() > deadline):
            next_offset = position
            break
        if (only_pinned and not entry.pinned) or (not layer and entry.layer in Layer.AUXILIARY):
            continue
        prompt, answer = _conversation(entry)
        tags = [tag for tag in entry.tags if not tag.startswith(INTERNAL_TAG)]
        if words and not _matches(words, entry, tags, [*prompt, answer]):
            continue
        prompts.append(_question_first(prompt))
        found.append(
            {name: getattr(entry, name) for name in ("key", "layer", "model", "namespace")}
            | {"tags": tags, "bytes": entry.size, "age": now - entry.created_at, "fresh": entry.is_fresh(now)}
            | {"answer": _summary(answer)[:PREVIEW_CHARS], **marks_of(entry)}
        )
    rows = [row | {"question": question} for row, question in zip(found, previews(prompts), strict=True)]
    return {"entries": rows, "next": next_offset}


def show_entry(store: TieredStore, key: str) -> dict[str, Any] | None:
    entry, described = find_entry(store, key), inspect(store, key)
    if entry is None or described is None:
        return None
    prompt, answer = _conversation(entry)
    return described | {
        **marks_of(entry),
        "request": _shortened(as_json(described["request"] or "")),
        "value": _shortened(as_json(described["value"] or "")),
        "prompt": [{"role": message.role, "text": _shortened(_summary(message))} for message in prompt],
        "answer": _shortened(_summary(answer)),
        "conversation": {"prompt": [_shown(message) for message in prompt], "answer": _shown(answer)},
    }


def marks_of(entry: Entry | None) -> dict[str, bool]:
    """Whether an operator chose to keep the entry, so that the page warns before it erases it."""
    return {"pinned": bool(entry and entry.pinned), "faq": bool(entry and FAQ_TAG in entry.tags)}


def _conversation(entry: Entry) -> tuple[list[Message], Message]:
    api, answer = api_named(str(entry.meta.get("api"))), stored_answer(entry)
    if not isinstance(api, TextApi) or answer is None:
        asked = _as_text(entry.request) or str(entry.meta.get("question") or entry.meta.get("function") or "")
        value = "" if entry.layer in _OPAQUE else _as_text(entry.value)
        kind = "text" if FAQ_TAG in entry.tags else "data"
        prompt = [Message("request", [Part(kind, asked)])] if asked else []
        return prompt, Message("answer", [Part(kind, value)] if value else [])
    try:
        query = api.parse(entry.request, {}, path=str(entry.meta.get("path", ""))) if entry.request else None
    except BadRequest:
        query = None
    content = api.content(answer)
    return api.transcript(query) if query else [], reply_of(content) if content else Message("assistant", [])


def _matches(words: list[str], entry: Entry, tags: list[str], messages: list[Message]) -> bool:
    parts = [part for message in messages for part in message.parts]
    texts = [part.name if part.kind == "attachment" else f"{part.name} {part.text}" for part in parts]
    tenant = "" if _HASH.search(entry.tenant) else entry.tenant
    text = "\n".join((entry.model, entry.namespace, tenant, *tags, *texts)).casefold()
    hashes = entry.key.casefold(), entry.tenant.casefold()
    return all(
        word in text or any(each.startswith(word) and len(word) >= _MIN_HASH_CHARS for each in hashes)
        for word in words
    )


def _question_first(prompt: list[Message]) -> list[str]:
    """The user's last turn, and then the others from the latest back."""
    turns = prompt[::-1]
    question = next((turn for turn in turns if turn.role == "user"), None)
    return [_summary(turn) for turn in sorted(turns, key=lambda turn: turn is not question)]


def _summary(message: Message) -> str:
    """A message as one text, with its own words before its calls and attachments."""
    pieces = []
    for part in sorted(message.parts, key=lambda part: part.kind != "text"):
        if part.kind == "attachment":
            pieces.append(f"[{part.name or part.text}]")
        elif part.kind == "call":
            pieces.append(f"{part.name}({' '.join(part.text.split())})")
        elif part.kind != "thought":
            pieces.append(part.text)
    return " ".join(pieces)


def _shown(message: Message) -> dict[str, Any]:
    parts = [
        part._replace(text=_shortened(part.text), image=part.image * (len(part.image) <= _MAX_IMAGE_CHARS))
        for part in message.parts
    ]
    return {"role": message.role, "parts": [part._asdict() for part in parts]}


def _as_text(data: bytes | None) -> str:
    head = (data or b"")[:_MAX_SEARCHED_BYTES]
    return "" if b"\0" in head else as_json(head.decode(errors="replace"))


def _shortened(text: str) -> str:
    more = len(text) - _MAX_SHOWN_CHARS
    return text if more <= 0 else f"{text[:_MAX_SHOWN_CHARS]}… ({more:,} more characters)"
