"""A text's vector as the mean of its sentences' cached vectors, weighted by their lengths in words.

This is near to exact for a static, mean-pooled embedder, and approximate for a contextual one. Only the
sentences' own vectors are stored, so no composed vector can ever answer an exact look-up.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rehit.core.errors import InputError
from rehit.library.vectors.encoding import Matrix, unit_length
from rehit.library.vectors.vector_cache import Steps, VectorCache

_BETWEEN_SENTENCES = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n\s*\n")
_WORD = re.compile(r"[\u3040-\u9fff]|\w+")


def compose(vectors: VectorCache, texts: Sequence[Any]) -> Steps[Matrix]:
    if not all(isinstance(text, str) for text in texts):
        raise InputError("match='sentences' takes only text")
    parts = [
        [part.strip() for part in _BETWEEN_SENTENCES.split(text) if part.strip()] or [text] for text in texts
    ]
    sentences = [sentence for listed in parts for sentence in listed]
    matrix = yield from vectors.embed(sentences)
    if not texts:
        return matrix
    weights = np.array([max(1, len(_WORD.findall(sentence))) for sentence in sentences], np.float32)
    starts = np.cumsum([0, *map(len, parts[:-1])])
    return unit_length(np.add.reduceat(matrix * weights[:, None], starts))
