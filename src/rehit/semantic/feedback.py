"""Turns "that answer was wrong" into something the matcher learns from."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from rehit.core.entry import Entry, Scope
from rehit.semantic.faq.rows import faq_row, mismatch_entry
from rehit.semantic.lookup.hits import asked_keys
from rehit.semantic.records import Record, entry_of, record_key, value_of
from rehit.stores.tiered.store import TieredStore

Result = TypeVar("Result")


def take_feedback(
    store: TieredStore, entry: Entry, correct: bool, purge: Callable[[], Result]
) -> Result | None:
    """Purges a wrong answer, and stores a complaint for each question that recently got that answer.

    A complaint is a record without an answer, and counts as an error for the risk model. A question whose
    nearest neighbour is a complaint gets no semantic hit, so a copy of the wrong answer cannot be served. The
    upstream's next answer replaces the complaint. For a pinned row, mismatches are stored instead.
    """
    store.counters.add("semantic_feedback", verdict="right" if correct else "wrong")
    if correct:
        return None
    sources = store.get_many([record_key(entry.key), *asked_keys(entry.key)])
    result = purge()
    now = store.clock()
    for source in sources:
        if source is None or (record := value_of(source, Record)) is None:
            continue
        if faq_row(entry):
            store.put(mismatch_entry(record.question, entry, source, now))
        elif store.get(record_key(record.key)) is None:  # else an audit has answered it since
            until = source.keep_until if entry.pinned else entry.keep_until
            store.put(_complaint(record, source, now, until))
    store.flush()
    return result


def _complaint(record: Record, source: Entry, now: float, until: float) -> Entry:
    unanswered = {"digest": "", "gist": b"", "facts": (), "group": "", "fresh_until": 0.0, "was_wrong": None}
    complaint = msgspec.structs.replace(
        record, role="complaint", time=now, weight=1, is_judged=True, **unanswered
    )
    key, scope = record_key(record.key), Scope(source.tenant, source.namespace, source.tags)
    return entry_of(key, complaint, scope, model=source.model, parent=record.key, since=now, until=until)
