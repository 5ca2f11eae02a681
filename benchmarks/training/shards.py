"""Building and loading token shards. Each command is a new process, and is timed from start to exit."""

import json
import os
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from importlib.metadata import version
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download

from benchmarks.peers import peer_environment
from benchmarks.report import at_least, at_most
from benchmarks.training.loading import BATCH_SIZE, SEQ_LEN
from rehit.core.units import format_size

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATASETS = "5.2.0"
FILES, FILE_BYTES, DOCUMENT_CHARS = 100, 1_000_000, 2000
PROCESSES = min(os.cpu_count() or 1, 8)
METHOD = f"""
The corpus is Python's standard library, repeated to {{millions:.0f}} million tokens. The peer is datasets {DATASETS} with the same tokenizer and {PROCESSES}
processes, one run each; its disk space includes a copy of the text. Loaders give shuffled batches of {BATCH_SIZE} × {SEQ_LEN:,} tokens.
`data.loader` stands beside the peer's fastest format, and `DataLoader` beside its usual one.
"""

_HERE = Path(__file__).parent
# A child's peak memory starts at its parent's, so each command gets a small parent.
_LAUNCHER = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print([time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss])
"""


class Run(NamedTuple):
    seconds: float
    peak_bytes: int
    result: Any


def run(*command: object, **environment: str) -> Run:
    launch = [sys.executable, "-c", _LAUNCHER, *map(str, command)]
    output = subprocess.run(launch, stdout=subprocess.PIPE, env=os.environ | environment, check=True).stdout
    result, _, figures = output.strip().rpartition(b"\n")
    seconds, peak = json.loads(figures)
    return Run(seconds, peak * (1 if sys.platform == "darwin" else 1024), json.loads(result))


def peer_python() -> Path:
    same = [f"{name}=={version(name).partition('+')[0]}" for name in ("transformers", "tokenizers", "torch")]
    return peer_environment("datasets", f"datasets=={DATASETS}", *same) / "python"


def measure(folder: Path) -> tuple[list[tuple], int]:
    """The rows of the table, and the number of tokens in the corpus."""
    python, tokenizer = peer_python(), Path(snapshot_download(TOKENIZER, allow_patterns=["*.json", "*.txt"]))
    corpus, rows = folder / "corpus", _rows()
    corpus.mkdir()
    for number in range(FILES):
        _write(corpus / f"{number:03}.jsonl", rows, FILE_BYTES)
    for_peer = {
        "HF_DATASETS_CACHE": str(folder / "peer"),
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "TRANSFORMERS_VERBOSITY": "error",
    }

    def build(files: Path, out: str, tokenizer: Path = tokenizer) -> Run:
        command = ["dataset", "build", files, "--tokenizer", tokenizer, "--out", folder / out]
        return run(Path(sys.executable).with_name("rehit"), *command, "--workers", PROCESSES, "--json")

    def both() -> tuple[Run, Run]:
        ours = build(corpus / "*.jsonl", "ours")
        theirs = run(python, _HERE / "peer.py", "map", corpus, tokenizer, PROCESSES, **for_peer)
        assert ours.result["documents"] + ours.result["empty"] == theirs.result["documents"]
        return ours, theirs

    first, first_peer = both()
    disk, disk_peer = _size(folder / "ours"), _size(folder / "peer")
    _write(corpus / "050.jsonl", rows, FILE_BYTES)
    again, again_peer = both()
    speeds = run(sys.executable, _HERE / "loading.py", folder / "ours", PROCESSES).result
    packing = [folder / "packed", PROCESSES, *again_peer.result["files"]]
    peer_speeds = run(python, _HERE / "peer.py", "load", *packing, **for_peer).result
    scaled = []
    for name, size in (("tenth", FILES * FILE_BYTES // 10), ("whole", FILES * FILE_BYTES)):
        _write(folder / f"{name}.jsonl", rows, size)
        scaled.append(build(folder / f"{name}.jsonl", name, tokenizer / "tokenizer.json"))
    small, large = scaled

    at_least("First build, times faster", first_peer.seconds / first.seconds, 1.2)
    at_least("Rebuild, times faster", again_peer.seconds / again.seconds, 10)
    at_most("Disk space ÷ the peer's", disk / disk_peer, 0.5)
    at_most("Time on ten times the corpus", large.seconds / small.seconds, 11)
    at_most("Memory on ten times the corpus", large.peak_bytes / small.peak_bytes, 1.5)
    table = [
        ("First build", f"{first.seconds:.2f} s", f"{first_peer.seconds:.2f} s"),
        (f"Rebuild, 1 file of {FILES} changed", f"{again.seconds:.2f} s", f"{again_peer.seconds:.2f} s"),
        ("Disk space", format_size(disk), format_size(disk_peer)),
    ]
    for way, own, peer in (
        ("`data.loader`", [each[0] for each in speeds], [max(each.values()) for each in peer_speeds]),
        ("`DataLoader`", [each[1] for each in speeds], [each["torch rows"] for each in peer_speeds]),
    ):
        for workers, ours, theirs in zip((0, PROCESSES), own, peer, strict=True):
            at_least(f"Tokens a second ÷ the peer's, {way}, {workers} workers", ours / theirs, 5)
        rates = (" / ".join(f"{rate / 1e6:.0f}" for rate in side) for side in (own, peer))
        table.append((f"{way}, million tokens/s, 0 / {PROCESSES} workers", *rates))
    return table, first.result["tokens"]


def _rows() -> Iterator[str]:
    """Numbered, so that no two documents are equal."""
    paths = [
        path
        for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
        if "site-packages" not in path.parts
    ]
    texts = (path.read_text("utf-8", "ignore") for path in paths)
    pieces = (text[at : at + DOCUMENT_CHARS] for text in texts for at in range(0, len(text), DOCUMENT_CHARS))
    return (json.dumps({"text": f"{number}. {piece}"}) + "\n" for number, piece in enumerate(cycle(pieces)))


def _write(path: Path, rows: Iterator[str], size: int) -> None:
    with path.open("w") as file:
        while size > 0:
            size -= file.write(next(rows))


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
