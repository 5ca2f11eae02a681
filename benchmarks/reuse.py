"""`rehit.kv.reuse`: the time to the first token after a stored prefix, in a new process, against cold."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial

from benchmarks.report import ROOT, at_least, run_in_parts, table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFIX_TOKENS, QUESTION_TOKENS, RUNS = 2000, 12, 3


def main() -> None:
    parts = {dtype: partial(_first_tokens, dtype) for dtype in ("float32", "bfloat16")}
    run_in_parts("reuse", "KV reuse in transformers", parts, _report)


def _first_tokens(dtype: str) -> dict:
    with tempfile.TemporaryDirectory() as store:
        cold = _child(dtype, store, "cold")
        warm = [_child(dtype, store, str(question)) for question in range(RUNS)]
    assert all(run["cached_tokens"] == PREFIX_TOKENS for run in warm), warm
    is_same = [run["token"] for run in warm] == cold["tokens"]
    return {"cold": cold["seconds"], "warm": min(run["seconds"] for run in warm), "is_same": is_same}


def _report(found: dict) -> str:
    rows = []
    for dtype, each in found.items():
        at_least(f"First token in {dtype}, cold ÷ stored prefix", each["cold"] / each["warm"], 10)
        times = (f"{each[side] * 1000:,.0f} ms" for side in ("warm", "cold"))
        rows.append((dtype, *times, "yes" if each["is_same"] else "no"))
    return f"""
{table(("First token", "Stored prefix", "Cold", "Same token"), rows)}

{MODEL.partition("/")[2]} answers {QUESTION_TOKENS} new tokens after a prefix of {PREFIX_TOKENS:,}. Each stored-prefix run is a new process, and its time
includes opening the store, hashing the weights and reading the pages. Both sides have loaded and warmed the model. Times are the best of {RUNS}.
"""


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
