"""Tiny random models with a byte tokenizer, and the means to hold the engine to transformers."""

import json

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rehit.core.entry import Scope
from rehit.engine.sampling import Sampling
from rehit.engine.sequence import Delta, Prompt

SPECIALS = ["<|start|>", "<|end|>"]
VOCAB_SIZE = 258
END = 257
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
LLAMA = {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
GPT2 = {"n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 512}


def save_model(folder, kind="llama", dtype="bfloat16", seed=0, shard="1GB", **fields):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = (GPT2 if kind == "gpt2" else LLAMA) | fields
    config = AutoConfig.for_model(kind, vocab_size=VOCAB_SIZE, bos_token_id=256, eos_token_id=END, **shape)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # large enough for attention to be sharp, and for biases and norms to matter
        for name, parameter in model.named_parameters():
            parameter.normal_(float(parameter.ndim == 1 and name.endswith("weight")), 0.2)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({} if kind == "gpt2" else {"chat_template": TEMPLATE})
    )
    return folder


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def load_truth(name):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def true_logits(model, prompt, generated):
    """Those that each generated token should have been drawn from."""
    import torch

    with torch.no_grad():
        return model(torch.tensor([prompt + generated[:-1]]), logits_to_keep=len(generated)).logits[0].numpy()


def mean_kl(truth, logits):
    def log_softmax(rows):
        rows = np.array(rows, np.float64)
        return rows - np.logaddexp.reduce(rows, axis=-1, keepdims=True)

    p, q = log_softmax(truth), log_softmax(logits)
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def num_used(pool):
    return sum(pool._num_used)


def num_cached(pool):
    return sum(pool._num_cached)


def used_bytes(pool):
    (exact, packed), layout = pool._num_used, pool.memory.layout
    return exact * layout.exact_bytes + packed * layout.packed_bytes


class Job:
    """A request that a test puts straight into the scheduler, to take its steps one by one."""

    def __init__(self, runtime, prompt, scope=Scope(), forced=(), blend=None, prompt_fields=None, **sampling):  # noqa: B008
        """`forced` tokens are taken whatever the logits say."""
        if runtime._worker._is_open:  # from here on, the test's thread owns the scheduler
            runtime._worker.close()
        self.prompt, self.pieces, self.logits = prompt, [], []
        sampling = Sampling(**{"max_tokens": len(forced) or 8, "seed": 0, "ignore_eos": True} | sampling)
        self.generation = runtime.prepare(
            Prompt(prompt, **blend or prompt_fields or {}), sampling, scope, runtime.clock(), self._hear
        )
        sequence = runtime.first_sequence(self.generation)
        if forced:
            sequence._sampler.pick = lambda *_: forced[sequence.num_generated]
        extend = sequence.extend
        sequence.extend = lambda logits: self.logits.append(logits.copy()) or extend(logits)
        runtime.scheduler.waiting.append(sequence)

    def _hear(self, piece):
        assert isinstance(piece, Delta), piece
        self.pieces.append(piece)

    def token_ids(self, choice=0):
        return [token for piece in self.pieces if piece.choice == choice for token in piece.token_ids]

    @property
    def cached_tokens(self):
        return self.generation.cached_tokens

    def kl_from(self, model):
        return mean_kl(true_logits(model, self.prompt, self.token_ids()), self.logits)


def run_all(runtime):
    for _ in range(10_000):
        if not runtime.scheduler.has_work:
            return
        runtime.scheduler.step()
    raise AssertionError("the scheduler never finished")


def run(runtime, prompt, **options):
    job = Job(runtime, prompt, **options)
    run_all(runtime)
    return job
