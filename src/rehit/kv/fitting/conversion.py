"""Multi-head attention to GQA or MQA (arXiv 2305.13245): average adjacent KV heads, then uptrain.

The result is another model, and a worse one until it has been trained for long. Only the attention is
trained here. GPT-2 has no grouped form in transformers, so it becomes GPTBigCode, its multi-query variant.
"""

import copy
import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GPTBigCodeConfig

from rehit.core.errors import ConfigError, InputError
from rehit.kv.compression.decoder import Decoder
from rehit.kv.fitting.corpus import mixed_samples, take_samples
from rehit.kv.fitting.descent import descend

_HELD_OUT = 8  # samples
_GPT2_SETTINGS = (
    "vocab_size", "n_positions", "n_embd", "n_layer", "n_head", "n_inner", "activation_function",
    "layer_norm_epsilon", "scale_attn_weights", "bos_token_id", "eos_token_id", "pad_token_id",
    "tie_word_embeddings",
)  # fmt: skip


def pool_heads(decoder: Decoder, num_kv_heads: int) -> Any:
    """A new model that stores `num_kv_heads` heads, each the mean of a group of the old ones."""
    is_gpt2, present = decoder.config.model_type == "gpt2", decoder.num_kv_heads
    choices = [count for count in range(1, present) if present % count == 0][: 1 if is_gpt2 else None]
    if not choices:
        raise ConfigError("This model has one KV head already")
    if num_kv_heads not in choices:
        reason = "transformers has no grouped form of GPT-2" if is_gpt2 else "the number must divide it"
        raise ConfigError(
            f"Cannot go from {present} KV heads to {num_kv_heads}: {reason}. "
            f"Choose {' or '.join(map(str, choices))}"
        )

    def pool(rows: Tensor) -> Tensor:
        return rows.float().unflatten(0, (num_kv_heads, -1, decoder.head_size)).mean(1).flatten(0, 1)

    weights = decoder.model.state_dict()
    if is_gpt2:
        config = _multi_query_config(decoder.config)
        for name, weight in weights.items():
            if name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")):
                weights[name] = weight = weight.T  # GPT-2 keeps these as [inputs, outputs].
            if ".c_attn." in name:
                queries, keys, values = weight.chunk(3)
                weights[name] = torch.cat([queries.float(), pool(keys), pool(values)])
    else:
        config = copy.deepcopy(decoder.config)
        config.num_key_value_heads = num_kv_heads
        weights |= {
            name: pool(each) for name, each in weights.items() if ".k_proj." in name or ".v_proj." in name
        }
    with decoder.device:
        model = AutoModelForCausalLM.from_config(config, dtype=decoder.model.dtype)
    model.load_state_dict(weights)
    model.generation_config = decoder.model.generation_config
    return model.eval()


def split_samples(
    decoder: Decoder, length: int, steps: int, documents: Iterable[str] | None
) -> tuple[list[list[int]], list[list[int]]]:
    """Samples to train on, and others to measure on."""
    if documents is None:
        training = mixed_samples(decoder, length, max(steps, 1), held_out=False)
        return training, mixed_samples(decoder, length, _HELD_OUT, held_out=True)
    samples = take_samples(decoder, documents, length, max(steps, _HELD_OUT) + _HELD_OUT)
    if len(samples) < 2:
        raise InputError(f"The text must give at least two samples of {length} tokens: one is held out")
    num_held_out = min(_HELD_OUT, -(-len(samples) // 4))
    return samples[num_held_out:], samples[:num_held_out]


@torch.no_grad()
def perplexity(model: Any, samples: list[list[int]]) -> float:
    with _in_32_bits(model):
        return math.exp(fmean(float(_loss(model, sample)) for sample in samples))


def uptrain(model: Any, samples: list[list[int]], steps: int, learning_rate: float) -> Iterator[float]:
    """Train the attention, and yield each step's loss."""
    attention = [weight for name, weight in model.named_parameters() if "attn." in name]
    with _in_32_bits(model):
        yield from descend(model, attention, partial(_loss, model), samples, steps, learning_rate)


def save_model(path: Path, model: Any, tokenizer: Any) -> None:
    """The folder appears whole or not at all."""
    try:
        with tempfile.TemporaryDirectory(dir=path.resolve().parent) as scratch:
            draft = Path(scratch) / "model"
            model.save_pretrained(draft)
            tokenizer.save_pretrained(draft)
            draft.replace(path.resolve())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}") from error


@contextmanager
def _in_32_bits(model: Any) -> Iterator[None]:
    """16 bits would round small updates away, and are many times slower on most processors."""
    # The weights alone are cast: the rotary frequencies must stay in 32 bits.
    dtype = model.dtype
    for weight in model.parameters():
        weight.data = weight.data.float()
    try:
        yield
    finally:
        for weight in model.parameters():
            weight.data, weight.grad = weight.data.to(dtype), None


def _multi_query_config(config: Any) -> Any:
    if config.scale_attn_by_inverse_layer_idx:
        raise ConfigError("A GPT-2 with scale_attn_by_inverse_layer_idx has no multi-query form")
    return GPTBigCodeConfig(**{name: getattr(config, name) for name in _GPT2_SETTINGS}, multi_query=True)


def _loss(model: Any, sample: list[int]) -> Tensor:
    ids = torch.tensor([sample], device=model.device)
    return model(input_ids=ids, labels=ids, use_cache=False).loss
