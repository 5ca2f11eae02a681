"""What approximate reuse of embeddings saves, and what it costs in recall."""

import random

import numpy as np

import rehit
from benchmarks.library import questions
from benchmarks.report import table

NUM_TEXTS, NUM_DOCUMENTS = 300, 3000


def with_typo(text: str, rng: random.Random) -> str:
    at = rng.randrange(len(text) - 1)
    return text[:at] + text[at + 1] + text[at] + text[at + 2 :]


def reused(match, originals, variants, documents):
    exact, embedded = questions.embedder(), set()

    def model(texts):
        embedded.update(texts)
        return exact(texts)

    with rehit.Cache("memory") as cache:
        embed = cache.embedder(model, model="minilm", match=match)
        embed(originals)
        served, vectors = [], []
        for text in variants:
            before = len(embedded)
            vector = embed(text)
            if len(embedded) == before:
                served.append(text)
                vectors.append(vector)
    if not served:
        return ["0%", ""]
    vectors, true = np.stack(vectors), exact(served)
    recall = questions.recalls(
        questions.nearest(vectors, documents), questions.nearest(true, documents)
    ).mean()
    return [f"{len(served) / len(variants):.0%}", f"{recall:.2f}"]


def measure() -> list[list[str]]:
    rng, texts = random.Random(0), questions.texts()
    documents = questions.embedder()(texts[:NUM_DOCUMENTS])
    ended = [text for text in texts[NUM_DOCUMENTS:] if text[-1] in ".?!"]
    known, others = ended[:NUM_TEXTS], ended[NUM_TEXTS : 2 * NUM_TEXTS]
    cases = [
        ("near-duplicate", "Other case, no final mark", [text.upper()[:-1] for text in known]),
        ("near-duplicate", "Two letters swapped", [with_typo(text, rng) for text in known]),
        ("near-duplicate", "Other questions", others),
        ("sentences", "Two known questions joined", [" ".join(rng.sample(known, 2)) for _ in known]),
    ]
    return [
        [f"`{match}`", name, *reused(match, known, variants, documents)] for match, name, variants in cases
    ]


def report(rows: list[list[str]]) -> str:
    return f"""
### Approximate reuse of embeddings

{table(("`match=`", "Variant", "Served", "Recall@5"), rows)}

{NUM_TEXTS} of those questions are embedded, and then their variants. Recall compares a reused vector's neighbours with the true vector's.
"""
