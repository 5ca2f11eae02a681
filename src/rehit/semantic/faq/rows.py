"""Pinned question and answer rows. Importing this loads no NumPy: an exact question needs no embedder."""

import unicodedata
from itertools import product
from typing import Final

import msgspec

from rehit.core.entry import FAQ_TAG, FOREVER, Entry, Layer, Selector
from rehit.core.keys import derive_key
from rehit.semantic.records import FORMAT, Space, name_of

ANY: Final = "*"  # in place of a tenant, a model or a system prompt
FAQ_PREFIX: Final = "faq-"
FAQ_ROWS: Final = Selector(layer=Layer.ANSWER, tags=(FAQ_TAG,))

Audience = tuple[str, str, str]  # tenant, model and system prompt


class FaqRow(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A pinned row, as stored in an entry's `meta`. The entry's value is the answer, as plain text."""

    faq: int  # the format
    question: str
    system: str = ANY
    space: Space | None = None
    vector: bytes = b""


def tidied(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def audiences(tenant: str, model: str, system: str) -> list[Audience]:
    """Returns the audiences that a request belongs to, the narrowest first."""
    return list(product((tenant, ANY), (model, ANY), (tidied(system), ANY)))


def faq_key(audience: Audience, question: str) -> str:
    tenant, model, system = audience
    return FAQ_PREFIX + derive_key(Layer.ANSWER, tenant, "", "faq", model, system, tidied(question))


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


def answer_digest(row: Entry) -> str:
    return name_of(row.value)


def faq_row(entry: Entry | None) -> FaqRow | None:
    """None if the entry is not a row that this release can read."""
    if entry is None or entry.meta.get("faq") != FORMAT:
        return None
    try:
        return msgspec.convert(entry.meta, FaqRow)
    except msgspec.ValidationError:
        return None
