"""The library: hits beside diskcache, joblib and LangChain, cached retrieval, and approximate reuse."""

from benchmarks.library import hits, questions, retrieval, reuse
from benchmarks.report import run_in_parts


def main() -> None:
    modules = {"hits": hits}
    if questions.SOURCE.exists():
        modules |= {"retrieval": retrieval, "approximate": reuse}
    else:
        print(f"Retrieval and approximate reuse are left out: they need {questions.SOURCE}.")

    def report(found: dict) -> str:
        return "\n\n".join(module.report(found[name]).strip() for name, module in modules.items())

    run_in_parts("library", "The library", {name: module.measure for name, module in modules.items()}, report)
