"""`rehit.kv.reuse`: the time to the first token after a stored prefix, in a new process, against cold.

`make bench ARGS="reuse bfloat16"` measures one precision alone, and leaves docs/benchmarks.md as it is.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext

from benchmarks.report import ROOT, table, verdict, write_section

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFIX_TOKENS, QUESTION_TOKENS, RUNS = 2000, 12, 3


def main() -> None:
    rows = []
    for dtype in sys.argv[1:] or ("float32", "bfloat16"):
        with tempfile.TemporaryDirectory() as store:
            cold = _child(dtype, store, "cold")
            warm = [_child(dtype, store, str(question)) for question in range(RUNS)]
        assert all(run["cached_tokens"] == PREFIX_TOKENS for run in warm), warm
        is_same = [run["token"] for run in warm] == cold["tokens"]
        seconds = min(run["seconds"] for run in warm)
        ratio = cold["seconds"] / seconds
        times = f"{cold['seconds'] * 1000:,.0f} ms", f"{seconds * 1000:,.0f} ms"
        rows.append(
            (dtype, *times, f"{ratio:.1f} ×", f"≥ 10 ×, {verdict(ratio >= 10)}", "yes" if is_same else "no")
        )
    figures = table(("First token", "Cold", "Stored prefix", "Sooner", "Target", "The same tokens"), rows)
    method = (
        f"{MODEL} in transformers answers a new question of {QUESTION_TOKENS} tokens after a prefix of "
        f"{PREFIX_TOKENS:,}. Each stored-prefix run is a new process, and its time includes opening the store, "
        "hashing the weights and reading the pages from a folder. Both sides have loaded the model and run it "
        f"once on a short prompt. Each figure is the best of {RUNS}."
    )
    if sys.argv[1:]:
        print(figures)
    else:
        write_section("reuse", "KV reuse in transformers", f"{figures}\n\n{method}")


def _child(*arguments: str) -> dict:
    command = [sys.executable, "-m", "benchmarks.reuse", *arguments]
    return json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


def _measure(dtype: str, store: str, question: str) -> dict:
    from pydoc_data.topics import topics

    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from rehit.kv import reuse

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    ids = AutoTokenizer.from_pretrained(MODEL).encode(topics["specialnames"][:20_000])

    def first_token(token_ids: list[int], block) -> tuple[float, int]:
        prompt, started = torch.tensor([token_ids]), time.perf_counter()
        with block:
            output = model.generate(
                prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=1, do_sample=False
            )
            return time.perf_counter() - started, int(output[0, -1])

    def asked(number: int) -> list[int]:
        return ids[:PREFIX_TOKENS] + ids[PREFIX_TOKENS + 100 * number :][:QUESTION_TOKENS]

    first_token(ids[:QUESTION_TOKENS], nullcontext())
    block = reuse(model, store)
    if question != "cold":
        seconds, token = first_token(asked(int(question)), block)
        return {"seconds": seconds, "token": token, "cached_tokens": block.cached_tokens}
    times, tokens = zip(*(first_token(asked(number), nullcontext()) for number in range(RUNS)), strict=True)
    first_token(asked(RUNS), block)
    return {"seconds": min(times), "tokens": tokens}


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
