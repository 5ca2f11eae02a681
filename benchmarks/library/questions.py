"""banking77's questions (Casanueva et al., 2020), embedded by all-MiniLM-L6-v2."""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np

import rehit
from benchmarks.report import DATA

SOURCE = DATA / "semantic" / "banking77.jsonl"


@functools.cache
def texts() -> list[str]:
    return [json.loads(line)["text"] for line in SOURCE.read_text("utf-8").splitlines()]


@functools.cache
def embedder():
    """Its vectors are kept between runs."""
    from rehit.semantic.embedders.factory import open_embedder

    model = open_embedder()
    cache = rehit.Cache(Path(tempfile.gettempdir()) / "rehit-benchmark-vectors")
    return cache.embedder(model.embed, model=model.identity)


def nearest(queries, documents, k=5):
    return np.argsort(-queries @ documents.T, axis=1, kind="stable")[:, :k]


def recalls(found, truth):
    return np.array(
        [len(set(ours) & set(right)) / len(right) for ours, right in zip(found, truth, strict=True)]
    )
