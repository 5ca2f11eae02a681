"""Near-duplicate text: MinHash (Broder, 1997) over the character 4-grams of the normalised words.

Letter case, spacing and punctuation are ignored. Numbers and English negations must be equal.
"""

import re
import unicodedata
from typing import Any

import numpy as np

from rehit.library.approximate.lookalikes import Sketch, code_of

MAX_DISTANCE = 14
MIN_JACCARD = 0.85

_GRAM = 4
_KEPT_HASHES = 256
_WORD = re.compile(r"\w+|[-+*/=<>%$€£](?=\s?\d)|(?<=\d)[.,](?=\d)")
_MUST_AGREE = re.compile(r"\d+|[-+*/=<>%$€£.,]|\b(?:no|not|never|none|nor|cannot|without|t)\b")
_MIXERS = np.arange(1, 128, 2, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def sketches(value: Any) -> list[Sketch] | None:
    if not isinstance(value, str):
        return None
    text = " ".join(_WORD.findall(unicodedata.normalize("NFKC", value).casefold()))
    if len(text) < _GRAM:
        return None
    characters = np.frombuffer(f" {text} ".encode("utf-32-le"), np.uint32).astype(np.uint64)
    hashes = np.zeros(len(characters) - _GRAM + 1, np.uint64)
    for offset in range(_GRAM):
        hashes = _mixed(hashes + characters[offset : offset + len(hashes)])
    smallest = np.unique(hashes)[:_KEPT_HASHES]
    bits = _mixed(smallest[:, None] ^ _MIXERS).min(axis=0) & np.uint64(1)
    detail = (smallest >> np.uint64(32)).astype("<u4").tobytes()
    return [Sketch(_MUST_AGREE.findall(text), code_of(bits == 1), detail)]


def are_alike(first: bytes, second: bytes) -> bool:
    ours, theirs = np.frombuffer(first, "<u4"), np.frombuffer(second, "<u4")
    union = np.union1d(ours, theirs)[:_KEPT_HASHES]
    return bool(np.isin(union, np.intersect1d(ours, theirs)).mean() >= MIN_JACCARD)


def _mixed(values: Any) -> Any:
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        values = (values ^ (values >> np.uint64(31))) * np.uint64(multiplier)
    return values ^ (values >> np.uint64(31))
