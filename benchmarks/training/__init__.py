"""The training caches: token shards beside Hugging Face datasets, frozen features, and GradCache."""

import tempfile
from pathlib import Path

from benchmarks.report import table, verdict, write_section
from benchmarks.training import models, shards


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows, method = shards.measure(Path(folder))
    more_rows, more_method = models.measure()
    lines = [(*row[:-1], verdict(row[-1])) for row in rows + more_rows]
    figures = table(["", "rehit", "Peer", "Ratio", "Target", ""], lines)
    write_section("training", "Training caches", f"{figures}\n\n{method}\n\n{more_method}")
