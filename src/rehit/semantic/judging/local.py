"""The local judge of whether two answers say the same thing.

The judge reduces an answer to a gist (a sentence vector joined to a hashed bag of words) and facts (numbers,
and a leading yes or no). `learning/wording.py` learns how much a tenant's equal answers differ in gist.
`LocalJudge.same` decides until that is learned, and wherever only two answers are at hand.
"""

import re
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rehit.core.bounded import BoundedMap
from rehit.semantic.embedders.base import Embedder
from rehit.semantic.guards.parsing import parse
from rehit.semantic.guards.vetoes import veto, vetoes
from rehit.semantic.records import name_of
from rehit.semantic.vectors import Vectors, normalised, packed

_WORD_DIMENSIONS = 256
_WORD_WEIGHT = 0.7
_WINDOW_CHARACTERS = 500  # the embedder reads this much from each end of an answer
_MAX_CHARACTERS = 20_000
_MAX_REMEMBERED = 4096
_MAX_FACTS = 40
_FEW_FACTS = 4
_SAME_COSINE = 0.75
_NEAR_COPY_COSINE = 0.85
_SHORT_CHARACTERS = 200
_YES_OR_NO = frozenset(("yes", "no", "true", "false"))

_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_]+")
_LIST_MARKER = re.compile(
    r"^(?:[^\S\n]|[#*])*+(?:step )?\d+[.):]\W*(?=\w)(?<=[\s*])", re.MULTILINE | re.IGNORECASE
)
_FIGURE = re.compile(r"(?:(?<![^\s(])-(?=\d))?\b[^\W\d]{0,40}+\d+(?:[.,]\d+)*\w*")
_THOUSANDS_COMMA = re.compile(r",(?=\d{3}(?!\d))")
_VERDICT = re.compile(r"\W*(yes|no|true|false)\s*(?:[,.!:;—]|$)", re.IGNORECASE)


class AnswerSignature(NamedTuple):
    digest: str
    gist: bytes = b""
    facts: tuple[str, ...] = ()


def digest_of(answer: str) -> str:
    return name_of("answer", " ".join(answer.split()))


def facts_of(answer: str) -> tuple[str, ...]:
    text = _LIST_MARKER.sub("", answer[:_MAX_CHARACTERS])
    figures = _FIGURE.findall(text.replace("−", "-").lower())
    facts = sorted({_THOUSANDS_COMMA.sub("", figure) for figure in figures})[:_MAX_FACTS]
    verdict = _VERDICT.match(text)
    return (*facts, verdict[1].lower()) if verdict else tuple(facts)


def facts_conflict(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    """Whether the facts contradict each other. An answer may add figures, but may not replace any."""
    if not ours or not theirs:
        return False
    one, other = set(ours), set(theirs)
    if len((one | other) & _YES_OR_NO) > 1:
        return True
    one, other = one - _YES_OR_NO, other - _YES_OR_NO
    fewer = min(len(one), len(other))
    return len(one & other) < (fewer if fewer <= _FEW_FACTS else fewer / 2)


class LocalJudge:
    """Compares answers with the local embedder, so that a verdict costs no call to a model."""

    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        self._meaning = lru_cache(maxsize=256)(self._embed)
        self._signatures = BoundedMap[str, AnswerSignature](_MAX_REMEMBERED)  # canned answers recur

    def read(self, answer: str) -> AnswerSignature:
        digest = digest_of(answer)
        signature = self._signatures.get(digest)
        if signature is None:
            gist = np.concatenate([self._meaning(_ends(answer)), _WORD_WEIGHT * _bag_of_words(answer)])
            signature = self._signatures[digest] = AnswerSignature(digest, packed(gist), facts_of(answer))
        return signature

    def same(self, one: str, other: str) -> bool:
        if digest_of(one) == digest_of(other):
            return True
        if facts_conflict(facts_of(one), facts_of(other)) or _is_an_edit(one, other):
            return False
        cosine = float(self._meaning(_ends(one)) @ self._meaning(_ends(other)))
        return cosine >= self._embedder.scaled(_SAME_COSINE)

    def interchangeable(self, one: str, other: str) -> bool:
        """A stricter `same`, for earlier replies: a follow-up such as "translate it" depends on the text."""
        if digest_of(one) == digest_of(other):
            return True
        if max(len(one), len(other)) > _SHORT_CHARACTERS or veto(one, other) or not self.same(one, other):
            return False
        cosine = float(self._meaning((one,)) @ self._meaning((other,)))
        return cosine >= self._embedder.scaled(_NEAR_COPY_COSINE)

    def _embed(self, windows: tuple[str, ...]) -> Vectors:
        return normalised(self._embedder.embed(windows).sum(axis=0))


def _ends(answer: str) -> tuple[str, ...]:
    text = answer.encode(errors="replace").decode()
    if len(text) <= _WINDOW_CHARACTERS:
        return (text,)
    return text[:_WINDOW_CHARACTERS], text[-_WINDOW_CHARACTERS:]


def _bag_of_words(answer: str) -> Vectors:
    bag = np.zeros(_WORD_DIMENSIONS, dtype=np.float32)
    for word in {word[:6] for word in _WORD.findall(answer[:_MAX_CHARACTERS].lower())}:
        hashed = zlib.crc32(word.encode())
        bag[hashed % _WORD_DIMENSIONS] += 1 if hashed >> 31 else -1
    return normalised(bag)


def _is_an_edit(one: str, other: str) -> bool:
    """Whether two short answers share most of their words, and the guards tell them apart."""
    if max(len(one), len(other)) > _SHORT_CHARACTERS:
        return False
    ours, theirs = parse(one), parse(other)
    shared = len(ours.vocabulary & theirs.vocabulary)
    if ours.vocabulary <= theirs.vocabulary or theirs.vocabulary <= ours.vocabulary:
        # Words were only added, such as a greeting.
        return any(found.kind in ("negation", "order") for found in vetoes(one, other))
    return shared >= 0.5 * max(len(ours.vocabulary), len(theirs.vocabulary)) and veto(one, other) is not None
