"""Token shards beside Hugging Face datasets."""

import tempfile
from pathlib import Path

from benchmarks.report import table, write_section
from benchmarks.training import shards


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows, tokens = shards.measure(Path(folder))
    method = shards.METHOD.format(millions=tokens / 1e6)
    write_section("training", "Training caches", f"{table(('', 'rehit', 'datasets'), rows)}\n{method}")
