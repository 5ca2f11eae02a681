"""Drives the real semantic cache without HTTP and with remembered embeddings, so that many orders are affordable."""

import json
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from benchmarks.report import ROOT
from benchmarks.semantic.traffic import Asked, Wording
from rehit.core.entry import FOREVER, Entry, Layer, Scope
from rehit.semantic.embedders.base import Embedder
from rehit.semantic.embedders.factory import Models, open_embedder
from rehit.semantic.lookup.cache import SemanticCache
from rehit.semantic.options import SemanticOptions
from rehit.semantic.questions import UpstreamAnswer, UserQuestion
from rehit.semantic.records import name_of
from rehit.stores.factory import open_store


class Remembering(Embedder):
    def __init__(self, embedder: Embedder) -> None:
        self.identity, self.known, self._embedder = embedder.identity, {}, embedder

    def embed(self, texts):
        for text in texts:
            if text not in self.known:
                (self.known[text],) = self._embedder.embed([text])
        return np.array([self.known[text] for text in texts])

    def reads_whole(self, text):
        return len(text) < 200 or self._embedder.reads_whole(text)


@contextmanager
def remembering() -> Iterator[Remembering]:
    """The default embedder. What it makes is kept for the next run."""
    embedder = Remembering(open_embedder())
    kept = ROOT / ".peers" / f"vectors-{embedder.space.name}.npz"
    if kept.exists():
        with np.load(kept) as arrays:
            embedder.known.update(zip(json.loads(arrays["texts"].item()), arrays["vectors"], strict=True))
    count = len(embedder.known)
    try:
        yield embedder
    finally:
        if len(embedder.known) > count:
            kept.parent.mkdir(exist_ok=True)
            np.savez(kept, texts=json.dumps(list(embedder.known)), vectors=list(embedder.known.values()))


class Tally(NamedTuple):
    requests: int
    hits: int
    wrong: int

    @classmethod
    def of(cls, outcomes: Sequence[bool | None]) -> "Tally":
        """An outcome is None for a miss, and else whether the hit was right."""
        return cls(len(outcomes), sum(outcome is not None for outcome in outcomes), outcomes.count(False))

    @property
    def hit_rate(self) -> float:
        return self.hits / self.requests

    @property
    def error(self) -> float:
        return self.wrong / max(self.hits, 1)

    def __str__(self) -> str:
        return f"{self.hit_rate:.1%} hits, {self.error:.2%} wrong"


def answer_to(asked: Asked, wording: Wording) -> str:
    return wording(asked.label, random.Random(asked.question))


def simulate(
    stream: Iterable[Asked], wording: Wording, embedder: Embedder, options: SemanticOptions
) -> list[bool | None]:
    outcomes, labels = [], {}
    with open_store("memory") as store:
        cache = SemanticCache(store, options, Models(embedder, embedder))
        for asked in stream:
            key, now = name_of(asked.question), store.clock()
            question = UserQuestion(text=asked.question, key=key, context="", scope=Scope(), began_at=now)
            finding = cache.look_up(question)
            if finding.is_hit:
                cache.auditor.note_hit(finding.asked, finding.matched)
            outcomes.append(labels[finding.entry.key] == asked.label if finding.is_hit else None)
            if finding.asked is not None and (not finding.is_hit or finding.is_audit):
                text, labels[key] = answer_to(asked, wording), asked.label
                times = {"created_at": now, "fresh_until": FOREVER, "keep_until": FOREVER}
                entry = Entry(key=key, layer=Layer.ANSWER, value=text.encode(), **times)
                store.put(entry)
                audited = finding.entry.value.decode() if finding.is_audit else None
                cache.recorder.record_answer(
                    question, finding, UpstreamAnswer(text=text, entry=entry, audited=audited)
                )
        cache.close()
    return outcomes
