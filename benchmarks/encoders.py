"""Frozen features and GradCache on a real encoder, each beside the plain way."""

import json
import resource
import sys
import tempfile
import time

from benchmarks.report import at_least, at_most, table, write_section
from benchmarks.training.shards import run
from rehit.core.units import format_size

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
EXAMPLES, TOKENS = 512, 64
BATCH, CHUNK, PAIR_TOKENS = 256, 16, (16, 32)
METHOD = f"""
The encoder is {ENCODER.partition("/")[2]} in float32. An epoch trains a linear tagger on {EXAMPLES} examples of up to {TOKENS} tokens, and includes reopening the
store and hashing the weights. GradCache takes one step on {BATCH} pairs, in chunks of {CHUNK}. Each figure is one run.
"""


def main() -> None:
    # A process of its own, since memory is read from its high-water mark.
    found = run(sys.executable, "-c", f"import {__name__} as models; models.print_figures()").result
    plain, first, later = found["epochs"]
    (cached_seconds, cached_bytes), (whole_seconds, whole_bytes) = found["steps"]
    at_least(
        f"A later epoch on frozen features, times faster (the first took {first:.2f} s)", plain / later, 10
    )
    at_most("GradCache's memory ÷ a whole batch's", cached_bytes / whole_bytes, 0.25)
    at_most("GradCache's time ÷ a whole batch's", cached_seconds / whole_seconds, 1.5)
    rows = [
        ("A later epoch on frozen features", f"{later:.2f} s", f"{plain:.2f} s"),
        ("GradCache: added memory", format_size(cached_bytes), format_size(whole_bytes)),
        ("GradCache: time", f"{cached_seconds:.2f} s", f"{whole_seconds:.2f} s"),
    ]
    write_section(
        "encoders",
        "Frozen features and GradCache",
        f"{table(('', 'rehit', 'Plain PyTorch'), rows)}\n{METHOD}",
    )


def _steps() -> list[tuple[float, int]]:
    import psutil
    import torch
    from transformers import AutoModel

    from rehit.training import grad_cache_backward

    model = AutoModel.from_pretrained(ENCODER).train()
    sides = [torch.randint(1000, 30_000, (BATCH, length)) for length in PAIR_TOKENS]

    def pool(output, _=None):
        return output.last_hidden_state.mean(1)

    def loss_of(queries, passages):
        return torch.nn.functional.cross_entropy(queries @ passages.T, torch.arange(len(queries)))

    def whole(sides=sides):
        loss_of(*(pool(model(side)) for side in sides)).backward()

    def cached():
        grad_cache_backward(loss_of, *((model, side) for side in sides), chunk_size=CHUNK, pool=pool)

    whole([side[:2] for side in sides])
    resident, results = psutil.Process().memory_info().rss, []
    for step in (cached, whole):  # the smaller first, since the mark only rises
        started = time.perf_counter()
        step()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        results.append((time.perf_counter() - started, peak - resident))
    return results


def _epochs(store: str) -> list[float]:
    import torch
    from transformers import AutoModel

    from rehit.training import FrozenFeatures

    encoder = AutoModel.from_pretrained(ENCODER).requires_grad_(False).eval()
    head = torch.nn.Linear(encoder.config.hidden_size, 9)
    optimiser = torch.optim.AdamW(head.parameters())
    masks = (torch.arange(TOKENS) < torch.randint(TOKENS * 3 // 4, TOKENS + 1, (EXAMPLES, 1))).long()
    ids = torch.randint(1000, 30_000, masks.shape) * masks
    tags = (ids % 9).where(masks == 1, -100)

    def epoch(is_cached: bool) -> float:
        started = time.perf_counter()
        frozen = FrozenFeatures(encoder, store, ignore_padding=True) if is_cached else encoder
        for rows in torch.randperm(EXAMPLES).split(32):
            hidden = frozen(input_ids=ids[rows], attention_mask=masks[rows]).last_hidden_state
            torch.nn.functional.cross_entropy(head(hidden).flatten(0, 1), tags[rows].flatten()).backward()
            optimiser.step()
            optimiser.zero_grad()
        return time.perf_counter() - started

    return [epoch(False), epoch(True), epoch(True)]


def print_figures() -> None:
    steps = _steps()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        print(json.dumps({"steps": steps, "epochs": _epochs(folder)}))
