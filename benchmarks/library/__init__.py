"""The library: hits beside diskcache, joblib and LangChain, Proximity, and approximate reuse."""

from benchmarks.library import hits, questions, retrieval, reuse
from benchmarks.report import write_section


def main() -> None:
    parts = [hits.report()]
    if questions.SOURCE.exists():
        parts += [
            "### Retrieval\n",
            retrieval.report(),
            "### Approximate reuse of embeddings\n",
            reuse.report(),
        ]
    else:
        parts.append(f"Retrieval and approximate reuse were not measured: they need {questions.SOURCE.name}.")
    write_section("library", "The library", "\n".join(parts))
