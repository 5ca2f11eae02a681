"""Pinned rows and their mismatches. Importing this loads no NumPy: an exact question needs no embedder."""

import unicodedata
from typing import Final

import msgspec

from rehit.core.entry import FAQ_TAG, FOREVER, INTERNAL_TAG, Entry, Layer, Scope, Selector
from rehit.core.keys import derive_key
from rehit.semantic.records import FORMAT, Space, entry_of, name_of

ANY: Final = "*"  # in place of a tenant, a model or a system prompt
FAQ_PREFIX: Final = "faq-"
FAQ_ROWS: Final = Selector(layer=Layer.ANSWER, tags=(FAQ_TAG,))
MISMATCH_PREFIX: Final = "mismatch-"
MISMATCHES: Final = Selector(layer=Layer.SEMANTIC, tags=(f"{INTERNAL_TAG}mismatch",))

Audience = tuple[str, str, str]  # tenant, model and system prompt


class FaqRow(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A pinned row, as stored in an entry's `meta`. The entry's value is the answer, as plain text."""

    faq: int  # the format
    question: str
    system: str = ANY
    space: Space | None = None
    vector: bytes = b""


class Mismatch(msgspec.Struct, frozen=True):
    """A question that was wrongly given a pinned answer.

    Feedback purges the row, but the next import restores it, and other rows may hold the same answer. So a
    mismatch names the answer's text and not the row, and lasts until it is purged or evicted.
    """

    question: str
    answer: str  # a digest


def tidied(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def faq_key(audience: Audience, question: str) -> str:
    tenant, model, system = audience
    return FAQ_PREFIX + derive_key(Layer.ANSWER, tenant, "", "faq", model, system, tidied(question))


def ban_key(scope: Scope, question: str) -> str:
    """The key of the entry that keeps a question from semantic hits, after it got a wrong one."""
    return "banned-" + name_of(scope.tenant, scope.namespace, tidied(question).casefold())


def faq_entry(row: FaqRow, answer: str, tenant: str, model: str, tags: tuple[str, ...], now: float) -> Entry:
    return Entry(
        key=faq_key((tenant, model, row.system), row.question),
        layer=Layer.ANSWER,
        value=answer.encode(),
        created_at=now,
        fresh_until=FOREVER,
        keep_until=FOREVER,
        tenant=tenant,
        model=model,
        tags=(FAQ_TAG, *tags),
        pinned=True,
        meta=msgspec.to_builtins(row),
    )


def mismatch_entry(question: str, row: Entry, asked: Entry, now: float) -> Entry:
    """Builds a mismatch with the asking request's scope, so that erasing the asker's data removes it."""
    mismatch = Mismatch(tidied(question), name_of(row.value))
    key = MISMATCH_PREFIX + name_of(asked.tenant, asked.namespace, mismatch.question, mismatch.answer)
    scope = Scope(asked.tenant, asked.namespace, asked.tags + MISMATCHES.tags)
    return entry_of(key, mismatch, scope, model=asked.model, parent="", since=now, until=FOREVER)


def faq_row(entry: Entry | None) -> FaqRow | None:
    """None if the entry is not a row that this release can read."""
    if entry is None or entry.meta.get("faq") != FORMAT:
        return None
    try:
        return msgspec.convert(entry.meta, FaqRow)
    except msgspec.ValidationError:
        return None
