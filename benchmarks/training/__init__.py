"""The training caches: token shards beside Hugging Face datasets, frozen features, and GradCache."""

from benchmarks.report import run_in_parts, table
from benchmarks.training import models, shards


def report(found: dict) -> str:
    rows = table(("", "rehit", "Peer"), found["shards"]["rows"] + found["models"])
    return f"{rows}\n{shards.METHOD.format(millions=found['shards']['tokens'] / 1e6)}{models.METHOD}"


def main() -> None:
    run_in_parts("training", "Training caches", {"shards": shards.measure, "models": models.measure}, report)
