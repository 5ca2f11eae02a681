"""Tiny random models with a real, tiny tokenizer."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

PROSE = "The cat sat on the mat, and it was not in a hurry to go to the theatre of dreams.\n"
CODE = (
    "def total(items):\n    result = 0\n    for item in items:\n        result += item\n    return result\n\n"
)
VOCABULARY = 340
NUM_LAYERS = 4


@cache
def tokenizer():
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, initial_alphabet=alphabet, show_progress=False)
    inner.train_from_iterator([PROSE, CODE], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


def new_model(kind="llama", seed=0, **settings):
    shape = {"hidden_size": 64, "num_hidden_layers": NUM_LAYERS, "num_attention_heads": 4}
    if kind != "gpt2":
        shape |= {"num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 64}
    config = transformers.AutoConfig.for_model(
        kind,
        **{"max_position_embeddings": 512, **shape, **settings},
        vocab_size=VOCABULARY,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=None,
        pad_token_id=0,
    )
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


model = cache(new_model)


def text_ids(length, seed=0):
    """Prose and code with some random tokens in it, so that no two stretches are alike."""
    ids = torch.tensor(tokenizer().encode((PROSE + CODE) * (length // 20 + 2))[seed:][:length])
    ids[::5] = torch.randint(1, VOCABULARY, ids[::5].shape, generator=torch.Generator().manual_seed(seed))
    return ids[None]


def left_padded(rows):
    width = max(row.shape[1] for row in rows)
    pad = lambda row: torch.nn.functional.pad(row, (width - row.shape[1], 0))  # noqa: E731
    return {
        "input_ids": torch.cat([pad(row) for row in rows]),
        "attention_mask": torch.cat([pad(torch.ones_like(row)) for row in rows]),
    }


def generated_logits(model, steps=4, **inputs):
    """[batch, steps, vocabulary], decoding greedily."""
    inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
    output = model.generate(**inputs, max_new_tokens=steps, return_dict_in_generate=True, output_logits=True)
    return torch.stack(output.logits, dim=1)


def full_bytes(model, num_tokens):
    layers = model(text_ids(1)).cache.layers
    return num_tokens * sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)
