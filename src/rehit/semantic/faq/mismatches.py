"""Questions that were wrongly given a pinned answer.

The row goes with the feedback, but the next import brings it back, and other rows may hold the same answer.
So a mismatch is tied to the answer's text and not to the row, and lasts until it is purged or evicted.
Importing this loads no NumPy.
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
    """It takes the labels of the request that asked, so that the asker's erasure reaches it."""
    mismatch = Mismatch(tidied(question), answer_digest(row))
    key = MISMATCH_PREFIX + name_of(asked.tenant, asked.namespace, mismatch.question, mismatch.answer)
    scope = Scope(asked.tenant, asked.namespace, (*asked.tags, _TAG))
    return entry_of(key, mismatch, scope, model=asked.model, parent="", since=now, until=FOREVER)
