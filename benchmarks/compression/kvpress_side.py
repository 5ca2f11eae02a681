"""Runs in kvpress's environment. It reads one JSON request a line, and answers each with one line."""

import json
import runpy
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

import kvpress
import torch
from transformers import AutoModelForCausalLM, DynamicCache

SPEED = runpy.run_path(str(Path(__file__).parents[2] / "src/rehit/kv/evaluation/speed.py"))
MODEL, DTYPE, RATIO = sys.argv[1], sys.argv[2], 1 - float(sys.argv[3])
PRESSES = {
    "streaming": lambda: kvpress.StreamingLLMPress(RATIO),
    "h2o": lambda: kvpress.ObservedAttentionPress(RATIO),
    "snapkv": lambda: kvpress.SnapKVPress(RATIO),
    "merge": lambda: kvpress.MergingPress(kvpress.SnapKVPress(RATIO)),
    "kvzip": lambda: kvpress.KVzipPress(RATIO),
}


@cache
def model_for(attention):
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPE, attn_implementation=attention)


class Pressed:
    def __init__(self, method):
        self.method = method
        self.model = model_for("eager" if method == "h2o" else "sdpa")  # That press needs the weights.

    def prefill(self, **inputs):
        if self.method == "full":
            return self.model(**inputs)
        with PRESSES[self.method]()(self.model):
            return self.model(**inputs, past_key_values=DynamicCache())

    def compress(self, token_ids):
        self.cache = self.prefill(input_ids=torch.tensor([token_ids]), logits_to_keep=1).past_key_values
        self.length = len(token_ids)

    def predict(self, token_ids, last=0):
        held = [(layer.keys, layer.values) for layer in self.cache.layers]
        positions = torch.arange(len(token_ids) - 1)[None] + self.length
        ids = torch.tensor([token_ids[:-1]])
        output = self.model(ids, position_ids=positions, past_key_values=self.cache, logits_to_keep=last)
        for layer, (keys, values) in zip(self.cache.layers, held, strict=True):
            layer.keys, layer.values = keys, values
        return output.logits[0].float().log_softmax(-1)

    def recalls(self, fact, question):
        predicted = self.predict(question + fact["lead"] + fact["answer"], len(fact["answer"]))
        return predicted.argmax(-1).tolist() == fact["answer"]


def quality(context, continuation, facts, seen):
    full = Pressed("full")
    full.compress(context)
    truth, outcomes = full.predict(continuation), {}
    for method in PRESSES:
        pressed = Pressed(method)
        pressed.compress(context)
        predicted = pressed.predict(continuation)
        outcomes[method] = outcome = {
            "bytes_per_token": sum(2 * layer.keys.nbytes for layer in pressed.cache.layers) / len(context),
            "kl": float((truth.exp() * (truth - predicted)).sum(-1).mean()),
            "loss": float(torch.nn.functional.nll_loss(predicted, torch.tensor(continuation[1:]))),
            "found_later": [pressed.recalls(fact, fact["question"]) for fact in facts],
            "found_seen": [],
        }
        for number in seen if method == "snapkv" else ():
            pressed.compress(context + facts[number]["question"])
            outcome["found_seen"].append(pressed.recalls(facts[number], []))
    return outcomes


def speed(method, context):
    pressed = Pressed(method)
    return SPEED["time_generation"](pressed.model, context, pressed.prefill)


def versions():
    return {name: version(name) for name in ("kvpress", "transformers")}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        name, arguments = json.loads(line)
        answer = {"quality": quality, "speed": speed, "versions": versions}[name](**arguments)
        print(json.dumps(answer), file=answers, flush=True)
