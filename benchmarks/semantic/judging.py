"""A small real model as the judge, on the candidates that the cache would put before it."""

import copy
import os

import numpy as np

from benchmarks.semantic.traffic import recorded
from rehit.semantic.calibration.judge import error_rates
from rehit.semantic.embedders.base import Embedder
from rehit.semantic.judging.prompt import prompt_for, verdict_in

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
EACH, MIN_COSINE = 80, 0.7

_BATCH = 16
_REPLY_TOKENS = 4


def candidates(embedder: Embedder) -> list[tuple[str, str, bool]]:
    """Questions of short-answers, each with the answer to its nearest earlier one: half right, half wrong."""
    stream, found = recorded("short-answers", 0), {True: [], False: []}
    vectors = embedder.embed([asked.question for asked in stream])
    for place, asked in enumerate(stream[1:], 1):
        cosines = vectors[:place] @ vectors[place]
        if cosines.max() >= MIN_COSINE:
            stored = stream[np.argmax(cosines)]
            found[stored.label == asked.label].append((asked.question, stored.answer))
    return [(*pair, is_right) for is_right, pairs in found.items() for pair in pairs[:EACH]]


def measure(embedder: Embedder) -> dict:
    pairs = sorted(
        candidates(embedder), key=lambda pair: len(pair[0] + pair[1])
    )  # so that batches pad little
    replies = _replies([prompt_for(question, answer) for question, answer, _ in pairs])
    rates = error_rates(
        [(is_right, verdict_in(reply)) for (*_, is_right), reply in zip(pairs, replies, strict=True)]
    )
    return rates._asdict() | {
        "replies": [[pair[2], reply] for pair, reply in zip(pairs, replies, strict=True)]
    }


def _replies(prompts: list[str]) -> list[str]:
    """Greedy replies in bf16. The tokens that all prompts start with are computed once."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).eval()
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    rows = tokenizer(
        tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    ).input_ids
    prefix, replies = os.path.commonprefix(rows), []  # noqa: RUF071
    with torch.inference_mode():
        shared = model(torch.tensor([prefix]), logits_to_keep=1).past_key_values
        for start in range(0, len(rows), _BATCH):
            batch = [row[len(prefix) :] for row in rows[start : start + _BATCH]]
            gaps = [max(map(len, batch)) - len(row) for row in batch]
            ids = torch.tensor([prefix + [0] * gap + row for gap, row in zip(gaps, batch, strict=True)])
            mask = [
                [1] * len(prefix) + [0] * gap + [1] * len(row) for gap, row in zip(gaps, batch, strict=True)
            ]
            cache = copy.deepcopy(shared)
            cache.batch_repeat_interleave(len(batch))
            said = model.generate(
                ids,
                attention_mask=torch.tensor(mask),
                past_key_values=cache,
                max_new_tokens=_REPLY_TOKENS,
                do_sample=False,
            )
            replies += tokenizer.batch_decode(said[:, ids.shape[1] :], skip_special_tokens=True)
            print(f"Judged {len(replies)} of {len(rows)}", flush=True)
    return replies
