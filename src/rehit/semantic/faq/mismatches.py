"""Questions that were wrongly given a pinned answer.

Feedback purges the row, but the next import restores it, and other rows may hold the same answer. So a
mismatch names the answer's text and not the row, and lasts until it is purged or evicted. Importing this
module loads no NumPy.
"""

import msgspec

from rehit.core.entry import FOREVER, INTERNAL_TAG, Entry, Layer, Scope, Selector
from rehit.semantic.faq.rows import answer_digest, tidied
from rehit.semantic.records import entry_of, name_of

MISMATCH_PREFIX = "mismatch-"

_TAG = f"{INTERNAL_TAG}mismatch"

MISMATCHES = Selector(layer=Layer.SEMANTIC, tags=(_TAG,))


class Mismatch(msgspec.Struct, frozen=True):
    question: str
    answer: str  # a digest


def mismatch_entry(question: str, row: Entry, asked: Entry, now: float) -> Entry:
    """Builds a mismatch with the asking request's scope, so that erasing the asker's data removes it."""
    mismatch = Mismatch(tidied(question), answer_digest(row))
    key = MISMATCH_PREFIX + name_of(asked.tenant, asked.namespace, mismatch.question, mismatch.answer)
    scope = Scope(asked.tenant, asked.namespace, (*asked.tags, _TAG))
    return entry_of(key, mismatch, scope, model=asked.model, parent="", since=now, until=FOREVER)
