"""Answers really sampled from a small model, kept between runs because they are slow to make."""

import json

from blake3 import blake3

from benchmarks.report import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPERATURE = 0.7
MAX_TOKENS = 64
BATCH = 32


def sample_answers(questions: list[str]) -> list[str]:
    name = blake3(json.dumps([MODEL, TEMPERATURE, MAX_TOKENS, questions]).encode()).hexdigest(8)
    kept = ROOT / ".peers" / f"sampled-answers-{name}.json"
    if not kept.exists():
        answers = _generate(questions)
        kept.parent.mkdir(exist_ok=True)
        kept.write_text(json.dumps(answers))
    return json.loads(kept.read_text())


def _generate(questions: list[str]) -> list[str]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    answers = []
    for start in range(0, len(questions), BATCH):
        chats = [[{"role": "user", "content": question}] for question in questions[start : start + BATCH]]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
        )
        tokens = model.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=True, temperature=TEMPERATURE)
        answers += tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return answers
