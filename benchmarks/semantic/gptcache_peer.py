"""Runs in GPTCache's environment: its default cache over the questions and vectors in the given file."""

import json
import sys
from pathlib import Path

import numpy as np
from gptcache import Cache
from gptcache.adapter.api import get, init_similar_cache, put


class Precomputed:
    def __init__(self, vectors):
        self._vectors, self.dimension = vectors, vectors.shape[1]

    def to_embeddings(self, row, **_):
        return self._vectors[int(row)]


with np.load(sys.argv[1]) as arrays:
    cache, outcomes = Cache(), []
    init_similar_cache(str(Path(sys.argv[1]).parent), cache, embedding=Precomputed(arrays["vectors"]))
    for row, label in enumerate(arrays["labels"].tolist()):
        answer = get(str(row), cache_obj=cache)
        outcomes.append(None if answer is None else answer == label)
        if answer is None:
            put(str(row), label, cache_obj=cache)
print(json.dumps(outcomes))
