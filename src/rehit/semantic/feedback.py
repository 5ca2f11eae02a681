"""Turns "that answer was wrong" into something the matcher learns from."""

from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from rehit.core.entry import FOREVER, Entry, Scope
from rehit.semantic.faq.rows import Mismatch, ban_key, faq_row, mismatch_entry, tidied
from rehit.semantic.lookup.hits import questions_given
from rehit.semantic.records import Record, entry_of, name_of, record_key
from rehit.stores.tiered.store import TieredStore

Result = TypeVar("Result")

_MAX_COMPLAINTS = 5  # most questions that got the answer got it rightly, and must not all count as errors


def take_feedback(
    store: TieredStore, entry: Entry, correct: bool, purge: Callable[[], Result]
) -> Result | None:
    """Purges a wrong answer, and keeps it from the questions that got it, since any of them may be the one.

    Each such question is banned from semantic hits, so it cannot get a copy or a rewording of the answer.
    The latest ones also leave a complaint: a record without an answer, which counts as an error and makes its
    closest paraphrases miss until the upstream answers it. For a pinned row, mismatches are stored instead.
    """
    store.counters.add("semantic_feedback", verdict="right" if correct else "wrong")
    if correct:
        return None
    store.flush()
    questions = questions_given(store, entry.key)
    result = purge()
    now = store.clock()
    for place, (source, record) in enumerate(questions):
        if faq_row(entry):
            store.put(mismatch_entry(record.question, entry, source, now))
            continue
        scope, model = Scope(source.tenant, source.namespace, source.tags), source.model
        ban = Mismatch(tidied(record.question), name_of(entry.value))
        store.put(
            entry_of(
                ban_key(scope, record.question), ban, scope, model=model, parent="", since=now, until=FOREVER
            )
        )
        key, is_latest = record_key(record.key), place < _MAX_COMPLAINTS or record.key == entry.key
        if is_latest and store.get(key) is None:  # else an audit has answered it since
            until = source.keep_until if entry.pinned else entry.keep_until
            complaint = _complaint(record, now)
            store.put(entry_of(key, complaint, scope, model=model, parent=record.key, since=now, until=until))
    store.flush()
    return result


def _complaint(record: Record, now: float) -> Record:
    unanswered = {
        "digest": "",
        "group": "",
        "source": "",
        "fresh_until": 0.0,
        "features": (),
        "was_wrong": None,
    }
    return replace(record, role="complaint", time=now, weight=1, is_judged=True, **unanswered)
